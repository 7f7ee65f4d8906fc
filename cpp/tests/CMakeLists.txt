find_package(Threads REQUIRED)

add_library(core_under_test OBJECT ${core_sources})
target_include_directories(core_under_test PUBLIC ../src)

foreach(subject IN ITEMS key cache parameters)
  add_executable(test_${subject} test_${subject}.cpp)
  target_link_libraries(test_${subject} PRIVATE core_under_test Threads::Threads)
  add_test(NAME ${subject} COMMAND test_${subject})
  set_tests_properties(${subject} PROPERTIES TIMEOUT 60)
endforeach()
