# A bitmill model as a JNI library, for an Android app or a desktop JVM.
#
# In an app, point Gradle's externalNativeBuild at this file, give it the arguments
# "-DMODEL=/path/to/net.bml" and "-DBITMILL=/path/to/bitmill", and copy Classifier.java.
# Set its abiFilters to some of arm64-v8a, armeabi-v7a and x86_64.
# On a desktop with Linux, with JAVA_HOME set to a JDK:
#
#     cmake -S examples/phone -B build -DMODEL=pretrained:lenet5-tbn && cmake --build build
#     javac -d build examples/phone/*.java
#     java -cp build -Djava.library.path=build example.bitmill.Main digit.png
cmake_minimum_required(VERSION 3.18)
project(classifier C)

find_program(BITMILL bitmill REQUIRED NO_CMAKE_FIND_ROOT_PATH)
set(MODEL pretrained:lenet5-tbn CACHE STRING "A .bml file's full path, or pretrained:NAME")

# Gradle runs CMake once for each ABI. x86_64 is the emulator's.
set(target_arm64-v8a aarch64-android)
set(target_armeabi-v7a armv7-android)
set(target_x86_64 x86_64-android)
if(ANDROID)
  if(NOT DEFINED target_${ANDROID_ABI})
    message(FATAL_ERROR "bitmill has no code for ${ANDROID_ABI}. Leave it out of abiFilters.")
  endif()
  set(default_target ${target_${ANDROID_ABI}})
else()
  set(default_target ${CMAKE_SYSTEM_PROCESSOR}-linux)
endif()
set(BITMILL_TARGET ${default_target} CACHE STRING "A target of `bitmill export`")

if(EXISTS "${MODEL}")
  set(model_file "${MODEL}")
endif()
add_custom_command(
  OUTPUT net.o net.h
  COMMAND "${BITMILL}" export "${MODEL}" --to "${BITMILL_TARGET}" -o net.o --force
  DEPENDS ${model_file}
  VERBATIM)

add_library(classifier SHARED classifier.c ${CMAKE_CURRENT_BINARY_DIR}/net.o net.h)
target_include_directories(classifier PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
# Pictures are resized by C code in net.h, which should be quick in a debug build too.
target_compile_options(classifier PRIVATE -O2 -fopenmp)
target_link_options(classifier PRIVATE -fopenmp)
if(ANDROID)
  target_link_options(classifier PRIVATE -static-openmp)
else()
  # Only the headers are needed, and a headless JDK lacks some of JNI's libraries.
  find_package(JNI QUIET)
  if(NOT JAVA_INCLUDE_PATH)
    message(FATAL_ERROR "jni.h was not found. Set JAVA_HOME to a JDK.")
  endif()
  target_include_directories(classifier PRIVATE ${JAVA_INCLUDE_PATH} ${JAVA_INCLUDE_PATH2})
endif()
