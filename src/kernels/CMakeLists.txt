target_sources(gradsync_objects PRIVATE codec.c convert.c isa.c isa_scalar.c reduce.c topk.c)

# Only these files may use instructions that some CPUs lack.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(gradsync_objects PRIVATE isa_avx2.c isa_avx512.c)
  set_source_files_properties(isa_avx2.c TARGET_DIRECTORY gradsync_objects
                              PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c")
  set_source_files_properties(isa_avx512.c TARGET_DIRECTORY gradsync_objects
                              PROPERTIES COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mavx512dq")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_sources(gradsync_objects PRIVATE isa_neon.c)
endif()
