#pragma once

#include <cstdlib>
#include <filesystem>
#include <laminate/core/error.hpp>
#include <set>
#include <string>

namespace laminate::test {

/// An empty folder that lasts as long as this does.
class ScratchFolder {
public:
  ScratchFolder() {
    std::string name = std::filesystem::temp_directory_path() / "laminate-XXXXXX";
    require(mkdtemp(name.data()) != nullptr, "cannot make ", name);
    path_ = name;
  }

  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;

  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(const std::string& name) const { return path_ / name; }

  std::set<std::string> names() const {
    std::set<std::string> all;
    for (const auto& entry : std::filesystem::directory_iterator(path_)) all.insert(entry.path().filename());
    return all;
  }

private:
  std::filesystem::path path_;
};

}  // namespace laminate::test
