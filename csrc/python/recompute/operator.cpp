#include "python/recompute/operator.h"

#include <unordered_map>

namespace dnnl_norm::recompute {
namespace {

// `name` is None, or the name and the overload's name.
std::optional<c10::OperatorHandle> operator_named(pybind11::handle name) {
  if (name.is_none()) return std::nullopt;
  const auto [base, overload] = name.cast<std::pair<std::string, std::string>>();
  return c10::Dispatcher::singleton().findOp({base, overload});
}

Operator described(const c10::OperatorName& name, pybind11::handle describe) {
  const pybind11::gil_scoped_acquire gil;
  const pybind11::handle facts = describe(name.name, name.overload_name).release();
  const auto flag = [&](const char* field) { return facts.attr(field).cast<bool>(); };
  return {*c10::Dispatcher::singleton().findOp(name),
          facts,
          static_cast<Role>(facts.attr("role").cast<int>()),
          facts.attr("written").cast<std::vector<size_t>>(),
          flag("is_offered"),
          flag("is_product"),
          flag("is_our_norm"),
          flag("saves_little"),
          name.name == "aten::clone",
          operator_named(facts.attr("rebuilt_by")),
          operator_named(facts.attr("in_place_form"))};
}

}  // namespace

const Operator* Operator::of(const at::RecordFunction& function, pybind11::handle describe) {
  // An overload's name lives in its schema, so the address stands for the overload. A recorded call
  // may outlive this thread, so its Operator is never freed.
  thread_local std::unordered_map<const char*, const Operator*> seen;
  if (const auto found = seen.find(function.name()); found != seen.end()) return found->second;
  const std::string_view name = function.name();
  if (name.rfind("aten::", 0) != 0 && name.rfind("dnnl_norm::", 0) != 0) return nullptr;
  const std::optional<c10::OperatorName> full_name = function.operator_name();
  if (!full_name) return nullptr;

  static std::mutex mutex;
  static auto* const all = new std::unordered_map<const char*, Operator>;
  std::unique_lock lock(mutex);
  if (!all->count(function.name())) {
    lock.unlock();  // Python is asked without it, since that takes the GIL.
    Operator op = described(*full_name, describe);
    lock.lock();
    all->emplace(function.name(), std::move(op));
  }
  return seen[function.name()] = &all->at(function.name());
}

}  // namespace dnnl_norm::recompute
