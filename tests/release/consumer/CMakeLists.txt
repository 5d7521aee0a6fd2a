cmake_minimum_required(VERSION 3.12)
project(consumer C CXX)

find_package(pulseloco 0.1 REQUIRED COMPONENTS mpi cuda)

add_executable(alone alone.cpp)
target_link_libraries(alone pulseloco::pulseloco)
add_executable(minimal ../minimal.c)
target_link_libraries(minimal pulseloco::mpi m)
add_executable(gpu ../gpu.c)
target_link_libraries(gpu pulseloco::mpi pulseloco::cuda m)
