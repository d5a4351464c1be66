# Each layer adds its sources to gradsync_objects and what it links to gradsync_dependencies.
find_package(Threads REQUIRED)
add_library(gradsync_dependencies INTERFACE)
target_link_libraries(gradsync_dependencies INTERFACE Threads::Threads m ${CMAKE_DL_LIBS})

add_library(gradsync_objects OBJECT)
set_target_properties(gradsync_objects PROPERTIES C_VISIBILITY_PRESET hidden)
target_include_directories(gradsync_objects PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(gradsync_objects PUBLIC gradsync_dependencies)

add_library(gradsync SHARED $<TARGET_OBJECTS:gradsync_objects>)
add_library(gradsync::gradsync ALIAS gradsync)
set_target_properties(gradsync PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
target_include_directories(gradsync PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                           $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(gradsync PRIVATE gradsync_dependencies)
# dlclose must leave it loaded: a name lookup that was given up, and handlers at exit, run later.
target_link_options(gradsync PRIVATE -Wl,-Bsymbolic-functions -Wl,--exclude-libs,ALL -Wl,-z,nodelete)
