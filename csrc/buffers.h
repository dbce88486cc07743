// Checked views of the tensors that Python passes as DLPack capsules.
#pragma once

#include <pybind11/pybind11.h>

#include <string>

#include "kernels.h"

namespace lrsfn {

// The leading fields of DLPack's DLManagedTensor.
struct DlpackTensor {
  char* data;
  std::int32_t device_type, device_id, dimensions;
  std::uint8_t type_code, type_bits;
  std::uint16_t type_lanes;
  const Index *shape, *strides;
  std::uint64_t byte_offset;
};

inline void require(bool holds, const char* name, const char* fault) {
  if (!holds) throw pybind11::value_error(std::string(name) + " " + fault);
}

inline Type arithmetic_type(Type type) { return type == Type::kFloat64 ? type : Type::kFloat32; }

class Buffer {
 public:
  Buffer(pybind11::handle capsule, const char* name) : name_(name) {
    require(PyCapsule_IsValid(capsule.ptr(), "dltensor"), name, "must be an unused DLPack capsule");
    tensor_ = *static_cast<const DlpackTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
    require(tensor_.device_type == 1, name, "must be on the CPU");
    require(tensor_.dimensions == 0 || tensor_.strides, name, "must have strides");
    for (int axis = 0; axis < tensor_.dimensions; ++axis) size_ *= tensor_.shape[axis];
    require(size_ == 0 || tensor_.data, name, "has no storage");
    tensor_.data += tensor_.byte_offset;
    type_ = read_type();
    require(reinterpret_cast<std::uintptr_t>(tensor_.data) % (tensor_.type_bits / 8) == 0, name,
            "must be aligned to its element size");
  }

  Type type() const { return type_; }
  Index size() const { return size_; }

  // Any shape, as long as it is contiguous and has this type and size.
  void* flat(Type type, Index size) const {
    require(type_ == type, name_, "has the wrong dtype");
    require(size_ == size, name_, "has the wrong number of elements");
    Index expected = 1;
    for (int axis = tensor_.dimensions - 1; axis >= 0 && size_ > 0; --axis) {
      require(tensor_.shape[axis] == 1 || tensor_.strides[axis] == expected, name_,
              "must be contiguous");
      expected *= tensor_.shape[axis];
    }
    return tensor_.data;
  }

  double* doubles(Index size) const { return static_cast<double*>(flat(Type::kFloat64, size)); }

  Block block() const {
    require(tensor_.dimensions == 2, name_, "must have two dimensions");
    require(type_ == Type::kBFloat16 || type_ == Type::kFloat32 || type_ == Type::kFloat64, name_,
            "must be bfloat16, float32 or float64");
    const Index rows = tensor_.shape[0], columns = tensor_.shape[1];
    require(size_ == 0 || ((columns == 1 || tensor_.strides[1] == 1) &&
                           (rows == 1 || tensor_.strides[0] >= columns)),
            name_, "must have contiguous rows that do not overlap");
    return {tensor_.data, type_, rows, columns, rows > 1 && columns > 0 ? tensor_.strides[0] : 0};
  }

  // A contiguous float32 or float64 vector, as a block of one row.
  Block row() const { return {flat(arithmetic_type(type_), size_), type_, 1, size_, 0}; }

  // The number of rows of a matrix that takes part in an r × r problem.
  Index rank() const {
    require(tensor_.dimensions == 2 && tensor_.shape[0] >= 1 && tensor_.shape[0] <= kMaxRank, name_,
            "must be a matrix of 1 to 512 rows");
    return tensor_.shape[0];
  }

 private:
  Type read_type() const {
    const int code = tensor_.type_lanes == 1 ? tensor_.type_code : -1, bits = tensor_.type_bits;
    if (code == 0 && bits == 64) return Type::kInt64;
    if (code == 2 && bits == 16) return Type::kFloat16;
    if (code == 2 && bits == 32) return Type::kFloat32;
    if (code == 2 && bits == 64) return Type::kFloat64;
    if (code == 4 && bits == 16) return Type::kBFloat16;
    require(code == 6 && bits == 8, name_, "has an unsupported dtype");
    return Type::kBool;
  }

  const char* name_;
  DlpackTensor tensor_;
  Type type_;
  Index size_ = 1;
};

}  // namespace lrsfn
