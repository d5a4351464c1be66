#!/usr/bin/env bash
# shellcheck source=tests/support/shell.sh
source "$SOURCE_DIR/tests/support/shell.sh"

# What each folder of src/ may include, besides itself. Two columns meet in exchange.
declare -A BELOW=([base]='')
stack() { BELOW[$1]=$(for layer in "${@:2}"; do echo -n "$layer ${BELOW[$layer]} "; done); }
stack os base
stack kernels os
stack net kernels
stack memory kernels
stack bootstrap net
stack membership bootstrap
stack transport membership memory
stack collective transport
stack group collective
stack device kernels
stack coordinator device
stack exchange group coordinator
stack compress exchange
stack reducer compress
stack optimizer reducer

# Prints "FILE INCLUDED" for each #include "..." under the folder.
quoted_includes() { grep -rE '^\s*#\s*include\s+"' "$1" | sed -E 's/:.*include\s+"([^"]+)".*/ \1/'; }

upward_includes() {
    local file included layer
    quoted_includes "$1" | while read -r file included; do
        layer=${file#"$1"/} && layer=${layer%%/*}
        [[ $included != */* || ($included != *..* && -e $(dirname "$file")/$included) ]] && continue
        [[ " $layer ${BELOW[$layer]-} " == *" ${included%%/*} "* ]] || echo "$file includes $included"
    done
}

test_includes_point_only_downwards() { expect_equal "$(upward_includes "$SOURCE_DIR/src")" ""; }

test_an_include_that_points_up_or_across_is_noticed() {
    mkdir -p src/group src/device
    printf '#include "%s"\n' base/error.h reducer/plan.h >src/group/a.c
    printf '#include "%s"\n' group/group.h ../group/a.c >src/device/b.c
    expect_equal "$(upward_includes src | wc -l)" 3
}

test_every_folder_is_a_layer() {
    local folder
    for folder in "$SOURCE_DIR"/src/*/; do
        [[ -v BELOW[$(basename "$folder")] ]] || fail "$folder has no place among the layers"
    done
}

# calls_outside PATH PATTERN: the files of src/, but for those under PATH, that match the pattern.
calls_outside() { (cd "$SOURCE_DIR/src" && grep -rlP --include='*.[ch]' "$2" . | sed "\,^./$1,d"); }

test_all_socket_reads_and_writes_are_in_one_file() {
    local calls='(?<![\w.>])(?<!gsync_status )(send|recv|sendto|recvfrom|sendmsg|recvmsg|readv|writev)\(\w'
    expect_equal "$(calls_outside none "$calls")" ./net/stream.c
}

test_what_only_linux_has_is_in_one_folder() {
    local calls='\b(syscall|memfd_create|eventfd\w*|madvise|mremap|fallocate|sysinfo|\w+affinity(_np)?)\('
    expect_equal "$(calls_outside os/ "$calls(?<!cpu_affinity\()|<linux/|\"/(proc|sys)/|SO_PEERCRED")" ""
}

test_no_folder_has_more_than_eighteen_c_files() {
    expect_equal "$(find "$SOURCE_DIR"/{src,cli} -name '*.c' -printf '%h\n' | sort | uniq -c | awk '$1 > 18')" ""
}

test_examples_and_public_headers_use_nothing_internal() {
    local file included
    { quoted_includes "$SOURCE_DIR/examples" && quoted_includes "$SOURCE_DIR/include"; } |
        while read -r file included; do
            [[ ! -e $SOURCE_DIR/src/$included && $included != *../* ]] || fail "$file includes $included"
        done
}

run_tests
