#!/usr/bin/env bash
# shellcheck source=tests/install/expect.sh
source "$SOURCE_DIR/tests/install/expect.sh"

# A repository of the sources as they are now, committed or not.
make_repository() {
    mkdir "$1"
    cp -r "$SOURCE_DIR"/{CMakeLists.txt,LICENSE,cli,cmake,include,src} "$1"
    git -C "$1" init --quiet --initial-branch=main
    git -C "$1" add .
    git -C "$1" -c user.name=test -c user.email= -c commit.gpgsign=false commit --quiet --message=sources
}

# A project that fetches gradsync, and links the target $1.
make_project() {
    make_repository upstream
    cp "$SOURCE_DIR/examples/minimal/main.c" .
    cat >CMakeLists.txt <<END
cmake_minimum_required(VERSION 3.21)
project(user C)
include(FetchContent)
FetchContent_Declare(gradsync GIT_REPOSITORY file://$PWD/upstream GIT_TAG main)
FetchContent_MakeAvailable(gradsync)
add_executable(user main.c)
target_link_libraries(user PRIVATE $1)
END
}

# The other builds use GCC, so this one is also the proof that Clang compiles everything cleanly.
test_fetch_content_builds_it_from_a_git_url_with_clang() {
    need_program git clang
    make_project gradsync::gradsync
    expect_status 0 cmake -B build -G Ninja -DCMAKE_C_COMPILER=clang -DGRADSYNC_WERROR=ON
    expect_status 0 cmake --build build
    expect_average build/_deps/gradsync-build/bin/gradsync build/user
}

test_link_time_optimization_shows_no_internal_name_of_the_static_library() {
    need_program git gcc
    make_project gradsync::static
    echo 'int clock_ns, log_line;' >>main.c
    expect_status 0 cmake -B build -G Ninja -DCMAKE_C_COMPILER=gcc -DCMAKE_INTERPROCEDURAL_OPTIMIZATION=ON
    expect_status 0 cmake --build build --target user
    expect_average "$BUILD_DIR/bin/gradsync" build/user
}

run_tests
