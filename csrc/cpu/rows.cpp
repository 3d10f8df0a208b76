// Runs all three phases on one chunk of rows, then on the next. row_tiling.h shows the cuts.
#include "cpu/rows.h"

#include <algorithm>
#include <cstdint>
#include <functional>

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
  static int64_t bytes(const RowTiling& tiling) {
    return bytes_of_table<Real>(tiling.is_one_chunk ? 0 : tiling.table_size());
  }

  ParameterTable(const Parameters& parameters, const RowTables<Real>& tables,
                 const RowTiling& tiling, const ThreadPool& pool, ScratchGuard& scratch)
      : parameters_(parameters), tables_(tables), tiling_(tiling) {
    if (tiling.is_one_chunk) return;
    table_ = take_table<Real>(scratch, tiling.table_size());
    for_each_piece(tiling, pool, [&](int64_t group, int64_t index, int64_t at) {
      tables.fill(parameters, group, index, table_ + at);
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
  int64_t tile;  // counted from the first of the wave
  int64_t task;  // no other chunk that runs at the same time has this number
  bool starts_tile;
  ThreadPool threads;
};

// A task is some groups of one tile. If there are too few of those, threads share each chunk.
class Tasks {
 public:
  // The scratch has room for `most` tasks at a time.
  Tasks(const RowTiling& tiling, int64_t most, const ThreadPool& pool)
      : tiling_(tiling), most_(most), pool_(pool) {}

  static int64_t wanted(const RowTiling& tiling, const ThreadPool& pool) {
    return tiling.tiles * std::min(tiling.shape.groups, ceil_div(pool.threads, tiling.tiles));
  }

  template <class RunChunk>
  void run(int64_t first_tile, int64_t tiles, RunChunk run_chunk) const {
    const int64_t groups = tiling_.shape.groups, parts = std::min(groups, most_ / tiles);
    const int64_t tasks = tiles * parts;
    const bool is_even = parts == groups || groups % parts == 0 || groups > 4 * parts;
    const bool by_tasks = pool_.threads > tiling_.pieces || (tasks >= pool_.threads && is_even);
    const ThreadPool alone{1, pool_.parallel_for};
    (by_tasks && tasks > 1 ? pool_ : alone).for_each(tasks, [&](int64_t task) {
      const int64_t tile = task / parts, part = task % parts;
      const int64_t begin = tiling_.first_entry(first_tile + tile);
      const int64_t end = tiling_.first_entry(first_tile + tile + 1);
      const int64_t height = ceil_div(end - begin, ceil_div(end - begin, tiling_.chunk_rows));
      const int64_t first_group = groups * part / parts, end_group = groups * (part + 1) / parts;
      for (int64_t entry = begin; entry < end; entry += height) {
        for (int64_t group = first_group; group < end_group; ++group) {
          run_chunk(Chunk{tiling_, entry, std::min(height, end - entry), group, tile, task,
                          entry == begin, by_tasks && tasks > 1 ? alone : pool_});
        }
      }
    });
  }

 private:
  const RowTiling& tiling_;
  const int64_t most_;
  const ThreadPool& pool_;
};

template <class Real>
void run_rows(const RowForwardJob& job, const RowTiling& tiling, const RowKernels<Real>& kernels,
              const ThreadPool& pool, ScratchGuard& scratch) {
  const int64_t height = tiling.chunk_rows, task_sums = tiling.pieces * height;
  scratch.require_room(ParameterTable<Real>::bytes(tiling) + task_sums * sizeof(Moments));
  const RowTables tables(kernels, tiling);
  const ParameterTable parameters(job.parameters, tables, tiling, pool, scratch);
  const int64_t most =
      scratch.how_many_fit(Tasks::wanted(tiling, pool), task_sums * sizeof(Moments));
  Moments* const all_sums = scratch.take<Moments>(most * task_sums);

  const auto run_chunk = [&](const Chunk& chunk) {
    Moments* const sums = all_sums + chunk.task * task_sums;
    if (!job.replays) {
      chunk.for_each_piece(
          [&](int64_t i) { kernels.moments(chunk.block(i), job.input, sums + i * height); });
    }
    Centring<PerRow<Real>> maps;
    kernels.finish_forward(job, chunk.block(0), {sums, job.replays ? 0 : tiling.pieces, height},
                           maps);
    chunk.for_each_piece([&](int64_t i) {
      PieceOfTable<Real> room;
      kernels.forward(chunk.block(i), maps, parameters.piece(chunk.group, i, room), job.input,
                      job.output);
    });
  };
  const Tasks tasks(tiling, most, pool);
  for (int64_t first = 0; first < tiling.tiles; first += most) {
    tasks.run(first, std::min(most, tiling.tiles - first), run_chunk);
  }
}

template <class Real>
void run_rows(const RowBackwardJob& job, const RowTiling& tiling, const RowKernels<Real>& kernels,
              const ThreadPool& pool, ScratchGuard& scratch) {
  // The first tile's table of the columns' sums becomes their total. Each task of a wave has room
  // for its rows' sums, and each tile of it but that one has a table.
  const int64_t height = tiling.chunk_rows, task_sums = tiling.pieces * height;
  const int64_t table_size = job.gradients && !tiling.is_one_chunk ? tiling.table_size() : 0;
  const int64_t task_bytes = task_sums * sizeof(AffineGradients) +
                             (tiling.tiles > 1 ? bytes_of_table<double>(table_size) : 0);
  scratch.require_room(ParameterTable<Real>::bytes(tiling) + bytes_of_table<double>(table_size) +
                       task_bytes);
  const RowTables tables(kernels, tiling);
  const Parameters weights{job.parameters.weights, {}, false, {}};
  const ParameterTable parameters(weights, tables, tiling, pool, scratch);
  double* const total = take_table<double>(scratch, table_size);
  const int64_t most = scratch.how_many_fit(Tasks::wanted(tiling, pool), task_bytes);
  double* const further =
      take_table<double>(scratch, std::min(most, tiling.tiles - 1) * table_size);
  AffineGradients* const all_sums = scratch.take<AffineGradients>(most * task_sums);

  int64_t first = 0;  // tile of the wave
  const auto table_of = [&](int64_t tile) {
    return first + tile == 0 ? total : further + (tile - (first == 0)) * table_size;
  };
  const auto run_chunk = [&](const Chunk& chunk) {
    AffineGradients* const of_rows = all_sums + chunk.task * task_sums;
    Centring<PerRow<Real>> centrings;
    kernels.prepare_backward(job, chunk.block(0), centrings);
    chunk.for_each_piece([&](int64_t i) {
      PieceOfTable<Real> room;
      PieceOfTable<double> room_for_sums;
      const int64_t at = (chunk.group * tiling.pieces + i) * tiling.piece_size();
      double* const of_columns = table_size ? table_of(chunk.tile) + at : room_for_sums.numbers;
      if (job.gradients && chunk.starts_tile) std::fill_n(of_columns, tiling.piece_size(), 0.0);
      kernels.gradient_sums(chunk.block(i), centrings, parameters.piece(chunk.group, i, room),
                            job.grad_output, job.input,
                            job.grad_input ? of_rows + i * height : nullptr,
                            job.gradients ? of_columns : nullptr);
      if (job.gradients && !table_size) tables.store(job.gradients, chunk.group, i, of_columns);
    });
    if (!job.grad_input) return;
    RowBackwardMap<PerRow<Real>> maps;
    kernels.finish_backward(job, chunk.block(0), {of_rows, tiling.pieces, height}, maps);
    chunk.for_each_piece([&](int64_t i) {
      PieceOfTable<Real> room;
      kernels.backward(chunk.block(i), maps, parameters.piece(chunk.group, i, room),
                       job.grad_output, job.input, job.grad_input);
    });
  };
  const Tasks tasks(tiling, most, pool);
  for (; first < tiling.tiles; first += most) {
    const int64_t tiles = std::min(most, tiling.tiles - first);
    tasks.run(first, tiles, run_chunk);
    if (!table_size) continue;
    for_each_piece(tiling, pool, [&](int64_t group, int64_t index, int64_t at) {
      double* const sum = total + at;
      for (int64_t tile = first == 0; tile < tiles; ++tile) {
        std::transform(sum, sum + tiling.piece_size(), table_of(tile) + at, sum, std::plus());
      }
      if (first + tiles == tiling.tiles) tables.store(job.gradients, group, index, sum);
    });
  }
}

// The job's views are those that RowBlock describes.
template <class Job>
void run_shaped(const Job& job, const RowShape& shape, int tensors, bool sums,
                const ThreadPool& all_threads, ScratchGuard& scratch) {
  const Geometry& geometry = job.geometry;
  const ThreadPool pool = all_threads.for_samples(geometry.outer * geometry.channels);
  const bool streams = is_worth_streaming(geometry, /*reduces=*/true, pool) &&
                       fills_cache_lines(geometry, shape.width);
  const RowTiling tiling(shape, 2 * size_of(geometry.dtype), tensors, sums, streams);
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
  return {view.re, view.im, shape.runs_are_channels ? view.channel_stride : view.outer_stride,
          view.batch_stride, shape.members * view.channel_stride};
}

// A row job counts rows and their samples.
Geometry of_rows(const Geometry& geometry, const RowShape& shape) {
  return {geometry.sets(), shape.runs * shape.width, 1,
          geometry.dtype,  geometry.interleaved,     false};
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
  run_shaped(RowForwardJob{of_rows(job.geometry, shape),
                           of_group_norm(job.input, shape),
                           of_group_norm(job.output, shape),
                           job.parameters,
                           job.mode.statistic,
                           job.eps,
                           nullptr,
                           job.replays,
                           {job.statistics, shape.groups}},
             shape, pool, scratch);
}

void run_as_rows(const BackwardJob& job, const RowShape& shape, const ThreadPool& pool,
                 ScratchGuard& scratch) {
  run_shaped(RowBackwardJob{of_rows(job.geometry, shape),
                            of_group_norm(job.grad_output, shape),
                            of_group_norm(job.saved, shape),
                            nullptr,
                            job.parameters,
                            job.mode.statistic,
                            of_group_norm(job.grad_input, shape),
                            job.gradients,
                            {job.statistics, shape.groups}},
             shape, pool, scratch);
}

}  // namespace complexnorm::cpu
