# The core's GoogleTest suite, under the sanitizers named in VARLEN_SANITIZE.
find_package(GTest REQUIRED)

target_compile_options(varlen_options INTERFACE
  -fsanitize=${VARLEN_SANITIZE} -fno-sanitize-recover=all -O1 -g1)
target_link_options(varlen_options INTERFACE -fsanitize=${VARLEN_SANITIZE})

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS tests/native/*.cpp)
add_executable(native_tests ${test_sources})
target_link_libraries(native_tests PRIVATE ${varlen_parts} GTest::gtest_main)
