// Runs the kernels of changes.h on Python's arrays, without the GIL.
#include <nanobind/ndarray.h>

#include <bit>

#include "kernels/changes.h"
#include "python/binding.h"
#include "python/calling.h"

namespace nb = nanobind;

namespace aiocoll {
namespace {

template <class Byte, size_t kAxes = 1>
using ByteArray = nb::ndarray<Byte, nb::ndim<kAxes>, nb::c_contig, nb::device::cpu>;

size_t count_elements(size_t bytes, size_t width) {
  if (!std::has_single_bit(width) || width > 8 || bytes % width)
    throw std::invalid_argument("elements must be whole, and 1, 2, 4 or 8 bytes wide");
  return bytes / width;
}

nb::object find(ByteArray<const uint8_t> before, ByteArray<const uint8_t> after, ByteArray<uint8_t> gaps,
                ByteArray<uint8_t, 2> planes) {
  const size_t width = planes.shape(0), elements = count_elements(before.size(), width);
  Changes changes{gaps.data(), 0, planes.data(), planes.shape(1), 0};
  if (after.size() != before.size() || gaps.size() < changes.stride + elements / kLongGap)
    throw std::invalid_argument("the arrays' sizes do not fit");
  const bool fits = without_gil([&] {
    return find_changes(reinterpret_cast<const char*>(before.data()), reinterpret_cast<const char*>(after.data()),
                        elements, width, changes);
  });
  return fits ? nb::object(nb::make_tuple(changes.gap_bytes, changes.count)) : nb::none();
}

void apply(ByteArray<uint8_t> array, ByteArray<const uint8_t> gaps, ByteArray<const uint8_t, 2> planes) {
  const size_t width = planes.shape(0), elements = count_elements(array.size(), width);
  const Changes changes{const_cast<uint8_t*>(gaps.data()), gaps.size(), const_cast<uint8_t*>(planes.data()),
                        planes.shape(1), planes.shape(1)};
  if (!without_gil([&] { return apply_changes(reinterpret_cast<char*>(array.data()), elements, width, changes); }))
    throw std::invalid_argument("the changes do not fit the array");
}

}  // namespace

void bind_changes(nb::module_& module) {
  const auto exact = nb::arg().noconvert();  // or a kernel could write to a copy
  module.attr("LONG_GAP") = kLongGap;
  module.def("find_changes", find, exact, exact, exact, exact);
  module.def("apply_changes", apply, exact, exact, exact);
}

}  // namespace aiocoll
