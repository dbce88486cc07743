// The single-threaded kernels of one instruction set. Each works on a range of columns.
// Only plain data crosses this boundary: an inline function here would be compiled for several
// instruction sets, and the linker would keep any one of them.
#pragma once

#include <cstdint>

namespace lrsfn {

using Index = std::int64_t;

constexpr Index kMaxRank = 512;
// The longest sum in the arithmetic type. Probes and updates get ranges that start at its multiples.
constexpr Index kTile = 1024;

enum class Type { kBFloat16, kFloat16, kFloat32, kFloat64, kInt64, kBool };

struct Block {
  void* data;
  Type type;
  Index rows, columns, stride;
};

struct Range {
  Index begin, end;
};

// A transform's matrix with its columns in order of first use, so that leading zeros are skipped.
struct Staircase {
  const void* matrix;    // (rows, rows), in the arithmetic type
  const Index* sources;  // the block row that each column multiplies
  const Index* widths;   // how many columns each row uses; never falls
};

struct Target {
  void* data;
  Type type;
  Range columns;
  double keep, rate;
};

struct Update {
  Block block;
  const double* coefficients;
  const void *vector, *scale;
  const Target* targets;
  Index target_count;
};

// One parameter's part of a flat vector, as rows of the factor's length.
struct Piece {
  Range columns;
  Block factor;
  double unbias_first, unbias_second;
};

struct Adam {
  void *gradient, *first, *second;
  double beta1, beta2, eps;
  const Piece* pieces;
  Index piece_count;
};

// `sums` are added to, and only their lower triangle is right for a Gram matrix.
// `scratch` holds kTile doubles for each row, or three square matrices for a small problem.
struct Kernels {
  void (*fill_probes)(Block, Range, const std::int64_t* key, Index first_row);
  void (*row_peaks)(Block, Range, double* peaks);
  void (*gram)(Block, Range, const double* scales, bool wide, double* sums, void* scratch);
  void (*transform)(Block, Range, Staircase, const double* scales, double* sums, void* scratch);
  void (*project)(Block, Block rows, Range, double* sums);
  void (*update)(const Update&, Range);
  void (*adam)(const Adam&, Range);
  void (*whiten)(Index n, const double* gram, double floor, double cutoff, double* whitener,
                 double* scratch);
  void (*eigh)(Index n, const double* small, double* values, double* vectors, double* scratch);
  void (*spectrum)(Index n, const double* gram, const double* compressed, const double* rule,
                   double null_direction, bool complete, double* values, double* rotation,
                   double* core, double* damping_and_complement, double* scratch);
};

extern const Kernels baseline_kernels, avx2_kernels, avx512_kernels;

}  // namespace lrsfn
