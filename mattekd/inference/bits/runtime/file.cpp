#include "file.h"

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstring>
#include <memory>
#include <string_view>

#include "failure.h"
#include "sha256.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "The file's numbers are little-endian.");

namespace mattekd {
namespace {

using Text = std::string_view;

constexpr size_t NEWEST_VERSION = 3, LARGEST_FILE = 64 << 20;
// The digests of `layout` in `unpack`, which lists each array's name, type and shape: with the
// refiner, and without it.
constexpr Text LAYOUTS[] = {
    "18e8b1cfbeadbbf2f6a8f7fddbf517601cfcc83197c40c42e7831ac52f0c3f30",
    "ce3a3ab4da38c262f73baa4e869556e09c8c0d27f797a1e9ef93080f57248ae2",
};
constexpr Text SMALL_LAYOUTS[] = {
    "71f0c3f10fdd7db960a23c5d63bca84c933431eea5f48b7369ba387ba5e1c42c",
    "e9b332deae4133396f5d0ca5aa4b792db7aaf55cf8e31df7eb601b2dcec284eb",
};

struct Damaged {};

void expect(bool holds) {
  if (!holds) throw Damaged{};
}

// Takes a number from the front of the text.
size_t take_number(Text& text) {
  size_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  expect(error == std::errc{} && number <= LARGEST_FILE);
  text.remove_prefix(end - text.data());
  return number;
}

size_t whole_number(Text text) {
  const size_t number = take_number(text);
  expect(text.empty());
  return number;
}

// Reads as much of JSON as a safetensors header needs: objects, plain strings, lists of numbers.
class Json {
 public:
  explicit Json(Text text) : rest_(text) {}

  bool at_end() { return skip_space(), rest_.empty(); }

  Text string() {
    expect(take('"'));
    const size_t end = rest_.find('"');
    expect(end != Text::npos);
    const Text text = rest_.substr(0, end);
    rest_.remove_prefix(end + 1);
    return text;
  }

  std::vector<size_t> numbers() {
    std::vector<size_t> numbers;
    sequence('[', ']', [&] { skip_space(), numbers.push_back(take_number(rest_)); });
    return numbers;
  }

  // Calls `read_value` with each key.
  template <typename Read>
  void object(Read read_value) {
    sequence('{', '}', [&] {
      const Text key = string();
      expect(take(':'));
      read_value(key);
    });
  }

 private:
  void skip_space() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
  }

  bool take(char wanted) {
    const bool found = !at_end() && rest_.front() == wanted;
    rest_.remove_prefix(found);
    return found;
  }

  template <typename Read>
  void sequence(char open, char close, Read read_item) {
    expect(take(open));
    if (take(close)) return;
    do read_item();
    while (take(','));
    expect(take(close));
  }

  Text rest_;
};

struct Array {
  Text type, bytes;
  std::vector<size_t> shape;
};

struct Safetensors {
  std::map<Text, Text> metadata;
  std::map<Text, Array> arrays;
};

Safetensors parse(Text content) {
  uint64_t length;
  expect(content.size() >= sizeof length);
  memcpy(&length, content.data(), sizeof length);
  content.remove_prefix(sizeof length);
  expect(length <= content.size());
  Json header(content.substr(0, length));
  const Text data = content.substr(length);

  Safetensors parsed;
  size_t unclaimed = data.size();
  header.object([&](Text name) {
    if (name == "__metadata__")
      return header.object([&](Text key) { parsed.metadata[key] = header.string(); });
    Array& array = parsed.arrays[name];
    header.object([&](Text key) {
      if (key == "dtype") {
        array.type = header.string();
      } else if (key == "shape") {
        array.shape = header.numbers();
      } else {
        const std::vector<size_t> range = header.numbers();
        expect(key == "data_offsets" && range.size() == 2);
        expect(range[0] <= range[1] && range[1] <= data.size() && range[1] - range[0] <= unclaimed);
        array.bytes = data.substr(range[0], range[1] - range[0]);
        unclaimed -= array.bytes.size();
      }
    });
  });
  expect(header.at_end() && unclaimed == 0);
  return parsed;
}

template <typename Number>
void copy(Text bytes, std::vector<Number>& numbers) {
  numbers.resize(bytes.size() / sizeof(Number));
  memcpy(numbers.data(), bytes.data(), bytes.size());
}

void fill(Layer& layer, Text part, const Array& array) {
  if (part == "bits" || part == "weights")
    layer.outputs = array.shape[0], layer.side = array.shape[2];
  if (part == "bits") copy(array.bytes, layer.bits);
  if (part == "threshold") copy(array.bytes, layer.threshold);
  if (part == "weights") copy(array.bytes, layer.weights);
  if (part == "padding") copy(array.bytes, layer.padding);
  if (part == "scale") copy(array.bytes, layer.scale);
  if (part == "offset") copy(array.bytes, layer.offset);
  if (part == "slope") copy(array.bytes, layer.slope);
  if (part == "after") copy(array.bytes, layer.after);
}

File unpack(Safetensors parsed, const std::string& path) {
  expect(parsed.metadata["format"] == "mattekd bits");
  const size_t version = whole_number(parsed.metadata["version"]);
  if (version > NEWEST_VERSION)
    throw Failure{MATTEKD_NEWER_FILE, path + " has format " + std::to_string(version) +
                                          ", and this release reads up to " +
                                          std::to_string(NEWEST_VERSION) + ". Upgrade mattekd."};
  const Text frame_size = parsed.metadata["frame_size"];
  File file;
  file.is_small = parsed.metadata["variant"] == "bimobilenet_small";
  expect(version == (file.is_small ? 3 : frame_size.empty() ? 1 : 2));

  std::string content(frame_size), layout;
  for (const auto& [name, array] : parsed.arrays) {
    content.append(name).append(array.bytes);
    layout.append(name).append(" ").append(array.type);
    uint64_t size = array.type == "U8" ? 1 : sizeof(float);
    for (size_t side : array.shape) {
      layout += " " + std::to_string(side);
      expect((size *= side) <= LARGEST_FILE);
    }
    layout += "\n";
    expect(size == array.bytes.size());
  }
  expect(sha256(content) == parsed.metadata["sha256"]);
  const Text* known = file.is_small ? SMALL_LAYOUTS : LAYOUTS;
  if (const std::string digest = sha256(layout); digest != known[0] && digest != known[1])
    throw Failure{MATTEKD_DAMAGED_FILE, path + " does not hold the layers of bimobilenet" +
                                            (file.is_small ? "_small." : ".")};

  if (!frame_size.empty()) expect((file.frame_size = whole_number(frame_size)) > 0);
  for (const auto& [name, array] : parsed.arrays) {
    const size_t colon = name.find(':');
    fill(file.layers[std::string(name.substr(0, colon))], name.substr(colon + 1), array);
  }
  return file;
}

std::string read_bytes(const std::string& path) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(fopen(path.c_str(), "rb"), fclose);
  std::string content;
  char block[4096];
  while (const size_t count = file ? fread(block, 1, sizeof block, file.get()) : 0)
    expect(content.append(block, count).size() <= LARGEST_FILE);
  if (file && !ferror(file.get())) return content;
  const char* reason = strerror(errno);
  throw Failure{MATTEKD_CANNOT_READ, "Cannot read " + path + ": " + reason + "."};
}

}  // namespace

File read_file(const std::string& path) {
  try {
    const std::string content = read_bytes(path);
    return unpack(parse(content), path);
  } catch (const Damaged&) {
    throw Failure{MATTEKD_DAMAGED_FILE, path + " is damaged, or is not a .bits file."};
  }
}

}  // namespace mattekd
