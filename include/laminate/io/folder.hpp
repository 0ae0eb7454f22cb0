#pragma once
/// Replaces a folder of files as a whole.

#include <laminate/io/file.hpp>
#include <vector>

namespace laminate::detail {

/// Absolute, without links or a last slash.
inline fs::path plain_folder(const fs::path& path) {
  require(!path.empty(), "a folder's path is empty");
  const fs::path whole = fs::weakly_canonical(fs::absolute(path));
  return whole.has_filename() ? whole : whole.parent_path();
}

inline bool lies_within(const fs::path& inner, const fs::path& folder) {
  const fs::path relative = plain_folder(inner).lexically_relative(plain_folder(folder));
  return !relative.empty() && *relative.begin() != "..";
}

/// Where write_folder_atomically's last whole folder is: `path`, unless a kill came between its two renames.
inline fs::path surviving_folder(const fs::path& path) {
  const fs::path old = plain_folder(path).string() + ".replaced";
  return !fs::exists(path) && fs::exists(old) ? old : path;
}

/// Removes the folder `old`, after moving what is not `outdated`, and has no successor, into `path`.
template <std::predicate<const std::string&> Outdated>
void retire_folder(const fs::path& old, const fs::path& path, const Outdated& outdated) {
  if (!fs::exists(old)) return;
  for (const fs::path& entry : std::vector<fs::path>(fs::directory_iterator(old), {})) {
    const fs::path name = entry.filename();
    if (!outdated(name.string()) && !fs::exists(path / name)) fs::rename(entry, path / name);
  }
  fs::remove_all(old);
}

/// write_atomically for a folder, which `fill` writes under another name. An old one is moved aside only once the
/// new one is whole. Whatever else it holds stays, unless that name is `outdated`.
template <std::predicate<const std::string&> Outdated, std::invocable<const fs::path&> Fill>
void write_folder_atomically(fs::path path, bool replace, const Outdated& outdated, const Fill& fill) {
  path = plain_folder(path);
  const fs::path partial = path.string() + ".partial";
  const fs::path old = path.string() + ".replaced";
  require(!fs::exists(path) || fs::is_directory(path), path.string(), " already exists, and is not a folder");
  require(replace || !fs::exists(path) || fs::is_empty(path), path.string(), " already exists");
  require(path != fs::current_path(), path.string(), " is the working folder, which cannot be replaced; name another");
  try {
    fs::remove_all(partial);
    fs::create_directories(partial);
    fill(partial);
    if (fs::exists(path)) {
      fs::permissions(partial, fs::status(path).permissions());
      retire_folder(old, path, outdated);  // which a kill has left
      fs::rename(path, old);
    }
    fs::rename(partial, path);
    File::folder(path.parent_path()).sync();
    retire_folder(old, path, outdated);
  } catch (const std::exception& error) {
    std::error_code ignored;
    fs::remove_all(partial, ignored);
    throw Error(error.what());
  }
}

}  // namespace laminate::detail
