find_package(ZLIB REQUIRED)
find_library(XXHASH_LIBRARY xxhash REQUIRED)

add_library(examples_common STATIC dataset.c report.c)
target_include_directories(examples_common PUBLIC ${PROJECT_SOURCE_DIR}/examples)
target_link_libraries(examples_common PUBLIC gradsync::gradsync m PRIVATE ZLIB::ZLIB ${XXHASH_LIBRARY})
