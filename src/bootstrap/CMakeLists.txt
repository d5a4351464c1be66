find_package(PkgConfig REQUIRED)
pkg_check_modules(SODIUM REQUIRED IMPORTED_TARGET GLOBAL libsodium)
set_property(TARGET gradsync_dependencies APPEND PROPERTY INTERFACE_LINK_LIBRARIES PkgConfig::SODIUM)

target_sources(gradsync_objects PRIVATE
  address.c deadline.c lookup.c socket.c
  handshake.c lobby.c secret.c
  launcher.c plan.c store.c store_file.c store_pmi.c store_pmix.c store_torch.c venue.c
  forming.c meeting.c reception.c search.c
  connection.c gossip.c job.c link.c sentry.c stall.c watch.c
  agreement.c door.c rejoin.c)
