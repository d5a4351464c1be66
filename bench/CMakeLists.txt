include(${PROJECT_SOURCE_DIR}/cmake/subfolders.cmake)
