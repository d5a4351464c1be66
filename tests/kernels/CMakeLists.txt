gradsync_test(isa)
set(suites codec reduce topk)
foreach(suite ${suites})
  gradsync_test(${suite})
endforeach()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT GRADSYNC_SANITIZE)
  include(emulation/emulation.cmake)
endif()
