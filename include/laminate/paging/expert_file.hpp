#pragma once
/// One expert's weights and moments, as a page of host memory and as a file. docs/formats.md describes the file.

#include <array>
#include <laminate/core/concepts.hpp>
#include <laminate/io/checksum.hpp>
#include <laminate/io/saved_state.hpp>
#include <laminate/memory/tensor.hpp>

namespace laminate::detail {

template <PrecisionPolicy P>
class ExpertFormat {
public:
  /// A matrix of the page, with its rows padded as on the device.
  struct Field {
    std::string name;
    int matrix;  ///< 0 for gate_up, 1 for down
    int moment;  ///< −1 for the weights
    Index rows;
    Index cols;
    std::size_t offset;
  };

  /// `moments` says how many each of the two matrices has. The weights come first.
  ExpertFormat(Index width, Index hidden, const std::array<std::size_t, 2>& moments) {
    for (int moment = -1; moment < static_cast<int>(std::max(moments[0], moments[1])); ++moment) {
      const std::string prefix = moment < 0 ? weight_prefix : moment_name(static_cast<std::size_t>(moment), "");
      if (moment < static_cast<int>(moments[0])) add({prefix + "gate_up", 0, moment, 2 * hidden, width, bytes_});
      if (moment < static_cast<int>(moments[1])) add({prefix + "down", 1, moment, width, hidden, bytes_});
    }
  }

  const std::vector<Field>& fields() const { return fields_; }
  std::size_t bytes() const { return bytes_; }

  /// Calls `visit` with a view of the field in `page`.
  template <Callable<View<typename P::Master>> Visit>
    requires Callable<Visit, View<typename P::Moment>>
  static void with_view(const Field& field, std::byte* page, const Visit& visit) {
    field.moment < 0 ? visit(view<typename P::Master>(field, page)) : visit(view<typename P::Moment>(field, page));
  }

  template <Floating T>
  static View<T> view(const Field& field, std::byte* page) {
    return {reinterpret_cast<T*>(page + field.offset), field.rows, field.cols, padded_stride<T>(field.cols)};
  }

  /// Writes a new file and renames it to `path`, so that hard links to the old file keep the old contents.
  void write(const fs::path& path, Index expert, std::byte* page) const {
    SafetensorsWriter writer;
    writer.set_metadata("expert", std::to_string(expert));
    writer.set_metadata("checksum", checksum(page));
    for (const Field& field : fields_) {
      with_view(field, page, [&]<Floating T>(View<T> values) {
        writer.add(field.name, {values.rows, values.cols}, [values] {
          std::vector<T> dense;
          dense.reserve(static_cast<std::size_t>(values.rows * values.cols));
          for (Index row = 0; row < values.rows; ++row)
            dense.insert(dense.end(), &values(row, 0), &values(row, values.cols));
          return dense;
        });
      });
    }
    writer.write(path);
  }

  void read(const fs::path& path, Index expert, std::byte* page) const {
    const SafetensorsReader file(path);
    const auto says = [&](const char* key, const std::string& value) {
      return file.metadata().contains(key) && file.metadata().at(key) == value;
    };
    require(says("expert", std::to_string(expert)), file.name(), " is not the file of expert ", expert);
    require(file.entries().size() == fields_.size(), file.name(), " has ", file.entries().size(),
            " tensors, but this model and optimizer give an expert ", fields_.size());
    for (const Field& field : fields_) {
      with_view(field, page, [&]<Floating T>(View<T> values) {
        const TensorEntry& entry = file.entry(field.name);
        const std::vector shape{values.rows, values.cols};
        require(entry.shape == shape && entry.dtype == dtype_name<T>(), file.name(), ": ", field.name, " is ",
                entry.dtype, ' ', shape_text(entry.shape), " in the file, but the model expects ", dtype_name<T>(), ' ',
                shape_text(shape));
        const std::vector<T> dense = file.read<T>(field.name);
        for (Index row = 0; row < values.rows; ++row)
          std::copy_n(dense.begin() + row * values.cols, values.cols, &values(row, 0));
      });
    }
    require(says("checksum", checksum(page)), file.name(), " is damaged: its values do not match its checksum");
  }

  bool is_finite(std::byte* page) const {
    bool finite = true;
    each_value(page, [&]<Floating T>(T value) { finite = finite && std::isfinite(convert<RealOf<T>>(value)); });
    return finite;
  }

private:
  template <Callable<typename P::Master> Visit>
  void each_value(std::byte* page, const Visit& visit) const {
    for (const Field& field : fields_) {
      with_view(field, page, [&]<Floating T>(View<T> values) {
        for (Index row = 0; row < values.rows; ++row) {
          for (Index col = 0; col < values.cols; ++col) visit(values(row, col));
        }
      });
    }
  }

  void add(Field field) {
    bytes_ += field.moment < 0 ? tensor_bytes<typename P::Master>(field.rows, field.cols)
                               : tensor_bytes<typename P::Moment>(field.rows, field.cols);
    fields_.push_back(std::move(field));
  }

  std::string checksum(std::byte* page) const {
    std::uint64_t hash = 0;
    each_value(page, [&]<Floating T>(T value) {
      std::uint64_t bits = 0;
      std::memcpy(&bits, &value, sizeof value);
      hash = hash_on(hash, bits);
    });
    return std::to_string(hash);
  }

  std::vector<Field> fields_;
  std::size_t bytes_ = 0;
};

}  // namespace laminate::detail
