// A checked view of a Python array in main memory, taken through DLPack.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <stdexcept>
#include <string>
#include <type_traits>

#include "../kernels.h"
#include "recording.h"

namespace stapes {

inline void require(bool holds, const char* name, const char* complaint) {
  if (!holds) throw std::invalid_argument(std::string(name) + " " + complaint);
}

class Array {
 public:
  static constexpr int kMostAxes = 4;

  Array(nb::handle object, const char* name) : name_(name) {
    if (current_recording) current_recording->arrays.push_back(nb::borrow(object));
    nb::dlpack::dltensor tensor;
    if (const ExchangeApi* api = exchange_api_of(object.type())) {
      if (api->view(object.ptr(), &tensor) != 0) throw nb::python_error();
    } else {
      check(nb::try_cast(object, imported_, false), "must be an array");
      tensor.data = const_cast<void*>(imported_.data());
      tensor.device.device_type = imported_.device_type();
      tensor.ndim = int32_t(imported_.ndim());
      tensor.dtype = imported_.dtype();
      tensor.shape = const_cast<int64_t*>(imported_.shape_ptr());
      tensor.strides = const_cast<int64_t*>(imported_.stride_ptr());
    }
    check(tensor.device.device_type == nb::device::cpu::value, "must be in main memory");
    check(tensor.ndim >= 1 && tensor.ndim <= kMostAxes, "has the wrong number of axes");
    data = static_cast<char*>(tensor.data) + tensor.byte_offset;
    axes = tensor.ndim;
    dtype = tensor.dtype;
    int64_t dense = 1;
    for (int axis = axes - 1; axis >= 0; dense *= shape[axis--]) {
      shape[axis] = tensor.shape[axis];
      strides[axis] = tensor.strides && shape[axis] > 1 ? tensor.strides[axis] : dense;
      check(shape[axis] > 0, "is empty");
      check(axis == 0 ? strides[0] >= dense && (axes > 1 || strides[0] == 1) : strides[axis] == dense,
            "must be contiguous after its first axis");
    }
  }

  void check(bool holds, const char* complaint) const { require(holds, name_, complaint); }

  // A negative size matches any.
  template <class T>
  T* vector(int64_t size = -1) const {
    check(axes == 1 && (size < 0 || shape[0] == size), "has the wrong shape");
    return typed<T>();
  }

  template <class T>
  Matrix<T> matrix(int64_t rows = -1, int64_t columns = -1) const {
    check(axes == 2 && (rows < 0 || shape[0] == rows) && (columns < 0 || shape[1] == columns),
          "has the wrong shape");
    return {typed<T>(), shape[0], shape[1], strides[0]};
  }

  void* data;
  int axes;
  nb::dlpack::dtype dtype;
  int64_t shape[kMostAxes], strides[kMostAxes];

 private:
  // The start of DLPack's C exchange table. It describes a tensor in nanoseconds, where `__dlpack__`
  // takes microseconds, and a decoding step passes several hundred tensors.
  struct ExchangeApi {
    uint32_t major, minor;
    void *older, *allocate, *take, *give;
    int (*view)(void* object, nb::dlpack::dltensor* out);
  };

  static const ExchangeApi* exchange_api_of(nb::handle type) {
    static PyObject* known_type = nullptr;
    static const ExchangeApi* known_api = nullptr;
    if (type.ptr() == known_type) return known_api;
    const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
    if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return nullptr;
    const auto* api =
        static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    if (api->major != 1 || !api->view) return nullptr;
    known_type = type.inc_ref().ptr();
    return known_api = api;
  }

  template <class T>
  T* typed() const {
    check(dtype == nb::dtype<std::remove_const_t<T>>(), "has the wrong element type");
    return static_cast<T*>(data);
  }

  const char* name_;
  nb::ndarray<nb::ro> imported_;
};

}  // namespace stapes
