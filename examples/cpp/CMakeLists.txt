cmake_minimum_required(VERSION 4.4)
project(treadle_example LANGUAGES CXX)

find_package(treadle 0.1 REQUIRED)
add_executable(sliding_window sliding_window.cpp)
target_link_libraries(sliding_window PRIVATE treadle::treadle)
