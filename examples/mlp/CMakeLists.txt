find_package(PkgConfig REQUIRED)
pkg_check_modules(OPENBLAS REQUIRED IMPORTED_TARGET openblas)

add_executable(mlp main.c model.c options.c)
target_link_libraries(mlp PRIVATE examples_common PkgConfig::OPENBLAS)
