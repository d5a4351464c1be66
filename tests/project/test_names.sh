#!/usr/bin/env bash
# A name has one meaning in the whole library, so any internal headers can be included together.
# shellcheck source=tests/support/shell.sh
source "$SOURCE_DIR/tests/support/shell.sh"

# The kernel templates are no headers: each instruction set includes them, with macros of its own.
test_all_internal_headers_compile_in_one_file() {
    local folders
    (cd "$SOURCE_DIR/src" && find . -name '*.h' -not -path './kernels/template/*' && cd ../cli && find . -name '*.h') |
        sort | sed 's,^\./\(.*\),#include "\1",' >all.c
    (($(wc -l <all.c) > 100)) || fail "too few headers were found"
    IFS=: read -ra folders <<<"$SYSTEM_INCLUDES"
    "$CC" -std=c11 -D_GNU_SOURCE -Wall -Wextra -Wshadow -Werror -I"$SOURCE_DIR"/{include,src,cli} \
        "${folders[@]/#/-idirafter}" -fsyntax-only all.c
}

tags_defined_twice() { grep -rhoE --include='*.[ch]' '^(struct|enum|union) \w+ \{' "$@" | cut -d' ' -f2 | sort | uniq -d; }

test_no_type_name_has_two_meanings() { expect_equal "$(tags_defined_twice "$SOURCE_DIR"/{src,cli})" ""; }

test_a_type_name_with_two_meanings_is_noticed() {
    echo 'struct plan {' >a.c
    printf '%s\n' 'enum plan { A };' 'struct other {' >b.h
    expect_equal "$(tags_defined_twice .)" plan
}

run_tests
