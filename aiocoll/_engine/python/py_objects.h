// The objects that msgpack carries as they are: small ones, of dicts, lists and plain values. objects.py has the
// format.
#pragma once

#include <string_view>

#include "python/calling.h"

namespace aiocoll {

// These run no Python, and give null for an object or a message of any other kind, or one that is malformed.
nanobind::object pack_plain(nanobind::handle value);
nanobind::object unpack_plain(std::string_view message);

}  // namespace aiocoll
