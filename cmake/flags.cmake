# Compiler settings for every target of the project.
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

add_compile_definitions(_GNU_SOURCE)
# A fused multiply-add rounds differently, so contraction would make the bits depend on the CPU.
add_compile_options(-ffp-contract=off -Wall -Wextra -Wshadow
                    "$<$<COMPILE_LANGUAGE:C>:-Wconversion;-Wno-sign-conversion;-Wmissing-prototypes;-Wvla>")
if(GRADSYNC_WERROR)
  add_compile_options(-Werror)
endif()
if(GRADSYNC_SANITIZE)
  add_compile_options(-fsanitize=${GRADSYNC_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${GRADSYNC_SANITIZE})
endif()
