# The package that find_package(treadle) finds. Before 1.0, a minor version may change the interface.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(package_directory ${CMAKE_INSTALL_LIBDIR}/cmake/treadle)

file(GLOB public_headers CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/include/treadle/*.h)
target_sources(treadle PUBLIC FILE_SET HEADERS BASE_DIRS ${PROJECT_SOURCE_DIR}/include FILES ${public_headers})
install(TARGETS treadle EXPORT treadle FILE_SET HEADERS)
install(EXPORT treadle NAMESPACE treadle:: FILE treadle-config.cmake DESTINATION ${package_directory})
write_basic_package_version_file(treadle-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/treadle-config-version.cmake DESTINATION ${package_directory})
