# Defines dep::xxhash, dep::yyjson and dep::zstd, from pinned sources or from the system.

option(CKPTSTORE_SYSTEM_LIBRARIES "Use the system's xxHash (0.8+), yyjson (0.10+) and zstd (1.5+)" OFF)
set(CKPTSTORE_SOURCE_CACHE "${CMAKE_BINARY_DIR}/sdists" CACHE PATH
    "Where pinned source archives are kept; fill it beforehand to build offline")

add_library(dep_xxhash INTERFACE)
add_library(dep::xxhash ALIAS dep_xxhash)

if(CKPTSTORE_SYSTEM_LIBRARIES)
  find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
  target_include_directories(dep_xxhash SYSTEM INTERFACE "${XXHASH_INCLUDE_DIR}")
  find_package(yyjson CONFIG REQUIRED)
  add_library(dep_yyjson INTERFACE)
  target_link_libraries(dep_yyjson INTERFACE yyjson::yyjson)
  add_library(dep::yyjson ALIAS dep_yyjson)
  find_path(ZSTD_INCLUDE_DIR zstd.h REQUIRED)
  find_library(ZSTD_LIBRARY zstd REQUIRED)
  add_library(dep_zstd INTERFACE)
  target_include_directories(dep_zstd SYSTEM INTERFACE "${ZSTD_INCLUDE_DIR}")
  target_link_libraries(dep_zstd INTERFACE "${ZSTD_LIBRARY}")
  add_library(dep::zstd ALIAS dep_zstd)
  return()
endif()

# Unpacks a hash-pinned source distribution and sets <name>_SOURCES. pip is the transport, so the
# user's own index, proxy and certificates apply.
function(fetch_sdist name version sha256)
  set(archive "${CKPTSTORE_SOURCE_CACHE}/${name}-${version}.tar.gz")
  if(NOT EXISTS "${archive}")
    find_package(Python REQUIRED COMPONENTS Interpreter)
    set(pin "${CMAKE_BINARY_DIR}/${name}-pin.txt")
    file(WRITE "${pin}" "${name}==${version} --hash=sha256:${sha256}\n")
    execute_process(
      COMMAND "${Python_EXECUTABLE}" -m pip download --quiet --no-deps
              --no-binary ${name} --no-build-isolation --require-hashes
              -r "${pin}" --dest "${CKPTSTORE_SOURCE_CACHE}"
      RESULT_VARIABLE failed)
    if(failed)
      message(FATAL_ERROR "Could not download ${name}-${version}.tar.gz. "
              "Put it in CKPTSTORE_SOURCE_CACHE (${CKPTSTORE_SOURCE_CACHE}).")
    endif()
  endif()
  file(SHA256 "${archive}" actual)
  if(NOT actual STREQUAL sha256)
    message(FATAL_ERROR "${archive} has SHA-256 ${actual}, expected ${sha256}.")
  endif()
  file(ARCHIVE_EXTRACT INPUT "${archive}" DESTINATION "${CMAKE_BINARY_DIR}/_deps")
  set(${name}_SOURCES "${CMAKE_BINARY_DIR}/_deps/${name}-${version}" PARENT_SCOPE)
endfunction()

fetch_sdist(xxhash 3.5.0 84f2caddf951c9cbf8dc2e22a89d4ccf5d86391ac6418fe81e3c67d0cf60b45f)
target_include_directories(dep_xxhash SYSTEM INTERFACE "${xxhash_SOURCES}/deps/xxhash")

fetch_sdist(yyjson 4.0.6 fcd4dc15c1e39a30bf9fa85d56903029111506860fc3080ab0d81c6c6dacaa8c)
add_library(dep_yyjson STATIC "${yyjson_SOURCES}/yyjson/yyjson.c")
target_include_directories(dep_yyjson SYSTEM PUBLIC "${yyjson_SOURCES}/yyjson")
target_compile_definitions(dep_yyjson PUBLIC yyjson_api=)
add_library(dep::yyjson ALIAS dep_yyjson)

fetch_sdist(zstandard 0.23.0 b2d8c62d08e7255f68f7a740bae85b3c9b8e5466baa9cbf7f57f1cde0ac6bc09)
add_library(dep_zstd STATIC "${zstandard_SOURCES}/zstd/zstd.c")
target_include_directories(dep_zstd SYSTEM PUBLIC "${zstandard_SOURCES}/zstd")
target_compile_definitions(dep_zstd PUBLIC ZSTDLIB_VISIBLE= ZDICTLIB_VISIBLE= ZSTDERRORLIB_VISIBLE=)
# Only the fastest strategy is used, and the others take most of the time to compile.
foreach(strategy DFAST GREEDY LAZY LAZY2 BTLAZY2 BTOPT BTULTRA)
  target_compile_definitions(dep_zstd PRIVATE ZSTD_EXCLUDE_${strategy}_BLOCK_COMPRESSOR)
endforeach()
add_library(dep::zstd ALIAS dep_zstd)

if(SKBUILD)
  # The libraries are linked in, so their licences travel in the wheel. yyjson's opens its header.
  file(READ "${yyjson_SOURCES}/yyjson/yyjson.h" header LIMIT 4096)
  string(FIND "${header}" "*/" licence_end)
  string(SUBSTRING "${header}" 2 ${licence_end} licence)
  file(WRITE "${CMAKE_BINARY_DIR}/LICENSE.yyjson" "${licence}\n")
  install(FILES "${CMAKE_BINARY_DIR}/LICENSE.yyjson" DESTINATION ckptstore/licenses)
  install(FILES "${xxhash_SOURCES}/deps/xxhash/LICENSE"
          DESTINATION ckptstore/licenses RENAME LICENSE.xxhash)
  install(FILES "${zstandard_SOURCES}/zstd/LICENSE"
          DESTINATION ckptstore/licenses RENAME LICENSE.zstd)
endif()
