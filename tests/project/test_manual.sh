#!/usr/bin/env bash
# Every C block of the manual compiles. One with a main function also runs on two ranks, unless the line
# above it is <!-- compile only -->.
# shellcheck source=tests/support/shell.sh
source "$SOURCE_DIR/tests/support/shell.sh"

pages() { find "$SOURCE_DIR/README.md" "$SOURCE_DIR/docs" -name '*.md'; }

# Writes each block to PAGE-LINE.c, and marks those that are not to run with PAGE-LINE.c.idle.
extract_blocks() {
    awk -v name="$(basename "$1" .md)" '
        /^ *```/ && file { close(file); file = ""; next }
        file { print > file }
        /^ *```c$/ {
            file = name "-" FNR ".c"
            print "#line " FNR + 1 " \"" FILENAME "\"" > file
            if (above ~ /<!-- compile only -->/) print "" > (file ".idle")
        }
        NF { above = $0 }' "$1"
}

test_the_c_blocks_compile_and_run() {
    local page block programs=0 others
    local compile=("$CC" -std=gnu11 -Wall -Wno-unused-function -Werror -I"$SOURCE_DIR/include")
    read -ra others <<<"$(pkg-config --silence-errors --cflags-only-I mpich || true)"
    pages | while read -r page; do extract_blocks "$page"; done
    for block in *.c; do
        if ! grep -q 'int main(' "$block"; then
            "${compile[@]}" "${others[@]}" -include{gradsync,stdio,stdlib,string}.h -fsyntax-only "$block"
        elif [[ -e $block.idle ]]; then
            "${compile[@]}" "${others[@]}" -fsyntax-only "$block"
        else
            "${compile[@]}" "$block" -L"$BUILD_DIR" -Wl,-rpath,"$BUILD_DIR" -lgradsync -lm -o "${block%.c}"
            expect_status 0 timeout 120 gradsync run -n 2 -- "./${block%.c}"
            programs=$((programs + 1))
        fi
    done
    ((programs > 0)) || fail "the manual has no program"
}

test_links_lead_to_files() {
    local page target
    pages | while read -r page; do
        { grep -oP '\]\(\K(?!\w+:)[^)#]+' "$page" || true; } | while read -r target; do
            [[ -e $(dirname "$page")/$target ]] || echo "$page links to $target"
        done
    done >broken
    expect_equal "$(cat broken)" ""
}

test_every_call_that_it_names_exists() {
    pages | xargs -d '\n' grep -ohP '\bgsync_[a-z0-9_]*[a-z0-9]\b(?![*.]{1,3}`)' | sort -u >named
    grep -rohE '\bgsync_\w+' "$SOURCE_DIR/include" | sort -u >declared
    expect_equal "$(comm -23 named declared)" ""
}

run_tests
