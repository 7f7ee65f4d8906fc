#pragma once

#include <cstddef>
#include <deque>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "core/key.h"

namespace flag_gems {

// A bounded map for many threads, which drops its oldest entry when full.
// No value is destroyed under the lock: that may need the GIL, whose holder may be waiting for the lock.
template <class Value>
class Cache {
 public:
  using Held = std::shared_ptr<const Value>;

  explicit Cache(std::size_t capacity) : capacity_(capacity) {}

  Held find(const Key& key) const {
    const std::scoped_lock lock(mutex_);
    const auto found = entries_.find(key);
    return found == entries_.end() ? nullptr : found->second;
  }

  // When threads race to insert one key, the first wins.
  void insert(Key key, const Held& value) {
    Held evicted;
    const std::scoped_lock lock(mutex_);
    const auto [entry, inserted] = entries_.try_emplace(std::move(key), value);
    if (!inserted) return;
    oldest_first_.push_back(&entry->first);
    if (entries_.size() > capacity_) {
      evicted = std::move(entries_.extract(*oldest_first_.front()).mapped());
      oldest_first_.pop_front();
    }
  }

  void clear() {
    Entries dropped;
    const std::scoped_lock lock(mutex_);
    entries_.swap(dropped);
    oldest_first_.clear();
  }

  std::size_t size() const {
    const std::scoped_lock lock(mutex_);
    return entries_.size();
  }

  // Around a fork, so that the child does not inherit a lock whose owner it lacks.
  void lock() { mutex_.lock(); }
  void unlock() { mutex_.unlock(); }

 private:
  using Entries = std::unordered_map<Key, Held, KeyHash>;

  std::size_t capacity_;
  mutable std::mutex mutex_;
  Entries entries_;
  std::deque<const Key*> oldest_first_;
};

}  // namespace flag_gems
