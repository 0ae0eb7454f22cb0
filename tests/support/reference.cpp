#include "support/reference.hpp"

#include <laminate/io/safetensors.hpp>

namespace laminate::test {

template <class T>
HostMatrix<T> reference(const std::filesystem::path& file, const std::string& tensor) {
  const SafetensorsReader reader(data_folder() / file);
  const auto& shape = reader.entry(tensor).shape;
  HostMatrix<T> matrix(shape.size() == 1 ? 1 : shape.front(), shape.back());
  matrix.values = reader.read<T>(tensor);
  return matrix;
}

template HostMatrix<float> reference(const std::filesystem::path&, const std::string&);
template HostMatrix<double> reference(const std::filesystem::path&, const std::string&);

}  // namespace laminate::test
