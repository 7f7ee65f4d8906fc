#include <memory>
#include <thread>
#include <vector>

#include "check.h"
#include "core/cache.h"

namespace flag_gems {
namespace {

std::shared_ptr<const int> held(int value) { return std::make_shared<const int>(value); }

void a_full_cache_drops_its_oldest_entry() {
  Cache<int> cache(100);
  for (int i = 0; i < 1000; ++i) cache.insert({i}, held(i));
  check(cache.size() == 100);
  check(!cache.find({899}) && *cache.find({900}) == 900 && *cache.find({999}) == 999);
}

void the_first_insertion_of_a_key_wins() {
  Cache<int> cache(2);
  for (const int value : {1, 2, 3}) cache.insert({7}, held(value));
  cache.insert({8}, held(4));
  check(*cache.find({7}) == 1 && cache.size() == 2);
}

void a_value_in_use_outlives_its_entry() {
  Cache<int> cache(1);
  cache.insert({1}, held(1));
  const auto in_use = cache.find({1});
  cache.clear();
  cache.insert({2}, held(2));
  check(!cache.find({1}) && *in_use == 1 && *cache.find({2}) == 2);
}

// A destructor that ran under the lock would hang here.
void values_are_destroyed_outside_the_lock() {
  Cache<int> cache(1);
  std::vector<std::size_t> sizes;
  const int value = 0;
  const auto reenter = [&](const int*) { sizes.push_back(cache.size()); };
  cache.insert({1}, {&value, reenter});
  cache.insert({2}, {&value, reenter});
  cache.clear();
  check(sizes == std::vector<std::size_t>{1, 0});
}

void threads_find_insert_and_clear_at_once() {
  Cache<int> cache(16);
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int i = 0; i < 5000; ++i) {
        const int key = i * i % 37;
        const auto found = cache.find({key});
        check((!found || *found == key) && cache.size() <= 16);
        if (!found) cache.insert({key}, held(key));
        if (i % 500 == 0) cache.clear();
      }
    });
  }
}

}  // namespace
}  // namespace flag_gems

int main() {
  flag_gems::a_full_cache_drops_its_oldest_entry();
  flag_gems::the_first_insertion_of_a_key_wins();
  flag_gems::a_value_in_use_outlives_its_entry();
  flag_gems::values_are_destroyed_outside_the_lock();
  flag_gems::threads_find_insert_and_clear_at_once();
}
