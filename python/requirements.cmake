# Read before the rest of the build. Someone who runs pip sees only the end of a long log, so one message
# names every missing package.
find_program(PKG_CONFIG_EXECUTABLE pkg-config)
find_path(SODIUM_HEADER sodium.h)
find_path(XXHASH_HEADER xxhash.h)
find_path(DLPACK_HEADER dlpack/dlpack.h)

set(missing "")
foreach(needed PKG_CONFIG_EXECUTABLE=pkg-config SODIUM_HEADER=sodium.h XXHASH_HEADER=xxhash.h
               DLPACK_HEADER=dlpack/dlpack.h)
  string(REPLACE "=" ";" needed ${needed})
  list(POP_FRONT needed variable)
  if(NOT ${variable})
    string(APPEND missing " ${needed}")
  endif()
endforeach()
if(missing)
  message(FATAL_ERROR "Building gradsync from source needs:${missing}. Install a wheel instead, or run one of\n"
                      "  apt-get install pkg-config libsodium-dev libxxhash-dev libdlpack-dev\n"
                      "  conda install -c conda-forge pkg-config libsodium xxhash dlpack\n")
endif()
include_directories(SYSTEM ${XXHASH_HEADER} ${DLPACK_HEADER})
