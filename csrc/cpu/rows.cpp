// Runs all three phases on one chunk of rows, then on the next. row_tiling.h shows the cuts.
//
// Tables for all pieces lie in scratch. If its limit has no room for them, each piece is made on
// the stack when it is needed, which is slower and gives the same bits.
#include "cpu/rows.h"

#include <algorithm>
#include <cstdint>
#include <functional>
#include <utility>

#include "core/groups_as_rows.h"
#include "core/rows.h"
#include "cpu/cpu.h"
#include "cpu/huge_pages.h"
#include "cpu/isa.h"
#include "cpu/row_tables.h"

namespace complexnorm::cpu {
namespace {

template <class T>
int64_t bytes_of_table(int64_t numbers) {
  return numbers ? numbers * sizeof(T) + kTableAlignment : 0;
}

template <class T>
T* take_table(ScratchGuard& scratch, int64_t numbers) {
  char* const memory = scratch.take<char>(bytes_of_table<T>(numbers));
  return reinterpret_cast<T*>(memory + -reinterpret_cast<uintptr_t>(memory) % kTableAlignment);
}

// Calls visit(group, index, where that piece starts in a table) on each piece.
template <class Visit>
void for_each_piece(const RowTiling& tiling, const ThreadPool& pool, Visit visit) {
  pool.for_samples(tiling.table_size())
      .for_each(tiling.shape.groups * tiling.pieces, [&](int64_t i) {
        visit(i / tiling.pieces, i % tiling.pieces, i * tiling.piece_size());
      });
}

// The weights and biases as the kernels read them.
template <class Real>
class ParameterTable {
 public:
  ParameterTable(const Parameters& parameters, const RowTables<Real>& tables,
                 const RowTiling& tiling)
      : parameters_(parameters), tables_(tables), tiling_(tiling) {}

  int64_t bytes() const { return bytes_of_table<Real>(tiling_.table_size()); }

  void keep_in(ScratchGuard& scratch, const ThreadPool& pool) {
    table_ = take_table<Real>(scratch, tiling_.table_size());
    for_each_piece(tiling_, pool, [&](int64_t group, int64_t index, int64_t at) {
      tables_.fill(parameters_, group, index, table_ + at);
    });
  }

  const Real* piece(int64_t group, int64_t index, PieceOfTable<Real>& room) const {
    if (table_) return table_ + (group * tiling_.pieces + index) * tiling_.piece_size();
    tables_.fill(parameters_, group, index, room.numbers);
    return room.numbers;
  }

 private:
  const Parameters& parameters_;
  const RowTables<Real>& tables_;
  const RowTiling& tiling_;
  Real* table_ = nullptr;
};

struct Chunk {
  RowBlock block(int64_t index) const { return tiling.block(first_entry, entries, group, index); }

  // Calls visit(index) on each of its pieces.
  template <class Visit>
  void for_each_piece(Visit visit) const {
    threads.for_each(tiling.pieces, visit);
  }

  const RowTiling& tiling;
  int64_t first_entry, entries, group;
  int64_t tile;
  bool starts_tile;
  ThreadPool threads;
};

// Runs every chunk, and gives it room for a Sum of each row in each piece. A task is some groups of
// one tile. If there are too few tasks, or no room for them, threads share each chunk instead.
template <class Sum>
class Tasks {
 public:
  Tasks(const RowTiling& tiling, const ThreadPool& pool)
      : tiling_(tiling),
        pool_(pool),
        parts_(std::min(tiling.shape.groups, ceil_div(pool.threads, tiling.tiles))) {}

  int64_t bytes() const { return count() * sums_per_task() * sizeof(Sum); }

  template <class RunChunk>
  void run(ScratchGuard& scratch, RunChunk run_chunk) const {
    const int64_t groups = tiling_.shape.groups;
    const bool is_even = count() >= pool_.threads && (groups % parts_ == 0 || groups > 4 * parts_);
    const bool by_tasks =
        count() > 1 && (is_even || tiling_.pieces < pool_.threads) && scratch.has_room(bytes());
    Sum* const sums = scratch.take<Sum>((by_tasks ? count() : 1) * sums_per_task());
    const ThreadPool alone{1, pool_.parallel_for};
    (by_tasks ? pool_ : alone).for_each(count(), [&](int64_t task) {
      const int64_t tile = task / parts_, part = task % parts_;
      const int64_t first_group = groups * part / parts_, end_group = groups * (part + 1) / parts_;
      tiling_.for_each_chunk(tile, [&](int64_t entry, int64_t entries, bool is_first) {
        for (int64_t group = first_group; group < end_group; ++group) {
          run_chunk(Chunk{tiling_, entry, entries, group, tile, is_first, by_tasks ? alone : pool_},
                    sums + (by_tasks ? task : 0) * sums_per_task());
        }
      });
    });
  }

 private:
  int64_t count() const { return tiling_.tiles * parts_; }
  int64_t sums_per_task() const { return tiling_.pieces * tiling_.chunk_rows; }

  const RowTiling& tiling_;
  const ThreadPool& pool_;
  const int64_t parts_;  // into which the groups are cut
};

template <class Real>
void run_rows(const RowForwardJob& job, const RowTiling& tiling, const RowKernels<Real>& kernels,
              const ThreadPool& pool, ScratchGuard& scratch) {
  const RowTables tables(kernels, tiling);
  ParameterTable parameters(job.parameters, tables, tiling);
  const Tasks<Moments> tasks(tiling, pool);
  if (!tiling.is_one_chunk && scratch.has_room(parameters.bytes() + tasks.bytes())) {
    parameters.keep_in(scratch, pool);
  }
  const int64_t height = tiling.chunk_rows;
  tasks.run(scratch, [&](const Chunk& chunk, Moments* sums) {
    chunk.for_each_piece(
        [&](int64_t i) { kernels.moments(chunk.block(i), job.input, sums + i * height); });
    Centring<PerRow<Real>> maps;
    kernels.finish_forward(job, chunk.block(0), {sums, tiling.pieces, height}, maps);
    chunk.for_each_piece([&](int64_t i) {
      PieceOfTable<Real> room;
      kernels.forward(chunk.block(i), maps, parameters.piece(chunk.group, i, room), job.input,
                      job.output);
    });
  });
}

void add_piece(const RowTiling& tiling, const double* term, double* sum) {
  std::transform(sum, sum + tiling.piece_size(), term, sum, std::plus());
}

// The parameters' gradients without scratch, in a pass of their own.
template <class Real>
void sum_piece_by_piece(const RowBackwardJob& job, const RowTiling& tiling,
                        const RowKernels<Real>& kernels, const RowTables<Real>& tables,
                        const ThreadPool& pool) {
  for_each_piece(tiling, pool, [&](int64_t group, int64_t index, int64_t) {
    PieceOfTable<Real> weights;
    tables.fill(job.parameters, group, index, weights.numbers);
    PieceOfTable<double> total{};
    for (int64_t tile = 0; tile < tiling.tiles; ++tile) {
      PieceOfTable<double> of_tile{};
      tiling.for_each_chunk(tile, [&](int64_t entry, int64_t entries, bool) {
        const RowBlock block = tiling.block(entry, entries, group, index);
        Centring<PerRow<Real>> centrings;
        kernels.prepare_backward(job, block, centrings);
        kernels.gradient_sums(block, centrings, weights.numbers, job.grad_output, job.input,
                              nullptr, of_tile.numbers);
      });
      add_piece(tiling, of_tile.numbers, total.numbers);
    }
    tables.store(job.gradients, group, index, total.numbers);
  });
}

template <class Real>
void run_rows(const RowBackwardJob& job, const RowTiling& tiling, const RowKernels<Real>& kernels,
              const ThreadPool& pool, ScratchGuard& scratch) {
  const RowTables tables(kernels, tiling);
  Parameters needed = job.parameters;
  if (!needed.activated) needed.biases = {};
  ParameterTable parameters(needed, tables, tiling);
  const Tasks<AffineGradients> tasks(tiling, pool);
  const int64_t table_size = tiling.table_size(), height = tiling.chunk_rows;
  const int64_t all_tables = job.gradients ? tiling.tiles * table_size : 0;
  bool sums_columns = bool(job.gradients);
  double* of_tiles = nullptr;
  if (tiling.is_one_chunk) {
    // Each piece of the sums is complete at once.
  } else if (scratch.has_room(parameters.bytes() + bytes_of_table<double>(all_tables) +
                              tasks.bytes())) {
    parameters.keep_in(scratch, pool);
    of_tiles = take_table<double>(scratch, all_tables);
  } else if (std::exchange(sums_columns, false)) {
    sum_piece_by_piece(job, tiling, kernels, tables, pool);
    if (!job.grad_input) return;
  }

  tasks.run(scratch, [&](const Chunk& chunk, AffineGradients* of_rows) {
    Centring<PerRow<Real>> centrings;
    kernels.prepare_backward(job, chunk.block(0), centrings);
    chunk.for_each_piece([&](int64_t i) {
      PieceOfTable<Real> room;
      PieceOfTable<double> room_for_sums;
      const int64_t at =
          chunk.tile * table_size + (chunk.group * tiling.pieces + i) * tiling.piece_size();
      double* const of_columns = !sums_columns ? nullptr
                                 : of_tiles    ? of_tiles + at
                                               : room_for_sums.numbers;
      if (of_columns && chunk.starts_tile) std::fill_n(of_columns, tiling.piece_size(), 0.0);
      kernels.gradient_sums(chunk.block(i), centrings, parameters.piece(chunk.group, i, room),
                            job.grad_output, job.input,
                            job.grad_input ? of_rows + i * height : nullptr, of_columns);
      if (of_columns && !of_tiles) tables.store(job.gradients, chunk.group, i, of_columns);
    });
    if (!job.grad_input) return;
    RowBackwardMap<PerRow<Real>> maps;
    kernels.finish_backward(job, chunk.block(0), {of_rows, tiling.pieces, height}, maps);
    chunk.for_each_piece([&](int64_t i) {
      PieceOfTable<Real> room;
      kernels.backward(chunk.block(i), centrings, maps, parameters.piece(chunk.group, i, room),
                       job.grad_output, job.input, job.grad_input);
    });
  });
  if (!of_tiles) return;
  for_each_piece(tiling, pool, [&](int64_t group, int64_t index, int64_t at) {
    for (int64_t tile = 1; tile < tiling.tiles; ++tile) {
      add_piece(tiling, of_tiles + tile * table_size + at, of_tiles + at);
    }
    tables.store(job.gradients, group, index, of_tiles + at);
  });
}

// The job's views are those that RowBlock describes.
template <class Job>
void run_shaped(const Job& job, const RowShape& shape, int tensors, bool sums,
                const ThreadPool& all_threads, ScratchGuard& scratch) {
  const Geometry& geometry = job.geometry;
  const ThreadPool pool = all_threads.for_samples(geometry.outer * geometry.channels);
  const bool streams = is_worth_streaming(geometry, /*reduces=*/true, pool) &&
                       fills_cache_lines(geometry, shape.width);
  const RowTiling tiling(shape, 2 * size_of(geometry.dtype), tensors, sums, streams,
                         job.parameters.activated);
  const InstructionSet& isa = current_isa();
  const bool by_runs = shape.runs_are_channels;
  geometry.dtype == DType::kFloat64
      ? run_rows(job, tiling, isa.double_row_kernels(geometry, by_runs), pool, scratch)
      : run_rows(job, tiling, isa.float_row_kernels(geometry, by_runs), pool, scratch);
}

void run_shaped(const RowForwardJob& job, const RowShape& shape, const ThreadPool& pool,
                ScratchGuard& scratch) {
  run_shaped(job, shape, /*tensors=*/1, /*sums=*/false, pool, scratch);
}

void run_shaped(const RowBackwardJob& job, const RowShape& shape, const ThreadPool& pool,
                ScratchGuard& scratch) {
  if (!job.grad_input && !job.gradients) return;
  run_shaped(job, shape, /*tensors=*/2, bool(job.gradients), pool, scratch);
}

View of_layer_norm(const View& view) { return {view.re, view.im, 0, view.outer_stride}; }

View of_group_norm(const View& view, const RowShape& shape) {
  return {view.re, view.im,
          shape.runs_are_channels ? view.channel_stride : shape.positions * view.outer_stride,
          view.batch_stride, shape.members * view.channel_stride};
}

}  // namespace

void run(const RowForwardJob& job, const ThreadPool& pool, ScratchGuard& scratch) {
  request_huge_pages(job.geometry, job.output);
  RowForwardJob shaped = job;
  for (View* view : {&shaped.input, &shaped.output}) *view = of_layer_norm(*view);
  run_shaped(shaped, RowShape::of_layer_norm(job.geometry), pool, scratch);
}

void run(const RowBackwardJob& job, const ThreadPool& pool, ScratchGuard& scratch) {
  if (job.grad_input) request_huge_pages(job.geometry, job.grad_input);
  RowBackwardJob shaped = job;
  for (View* view : {&shaped.grad_output, &shaped.input, &shaped.grad_input})
    *view = of_layer_norm(*view);
  run_shaped(shaped, RowShape::of_layer_norm(job.geometry), pool, scratch);
}

void run_as_rows(const ForwardJob& job, const RowShape& shape, const ThreadPool& pool,
                 ScratchGuard& scratch) {
  RowForwardJob shaped = as_rows(job);
  for (View* view : {&shaped.input, &shaped.output}) *view = of_group_norm(*view, shape);
  run_shaped(shaped, shape, pool, scratch);
}

void run_as_rows(const BackwardJob& job, const RowShape& shape, const ThreadPool& pool,
                 ScratchGuard& scratch) {
  RowBackwardJob shaped = as_rows(job);
  for (View* view : {&shaped.grad_output, &shaped.input, &shaped.grad_input})
    *view = of_group_norm(*view, shape);
  run_shaped(shaped, shape, pool, scratch);
}

}  // namespace complexnorm::cpu
