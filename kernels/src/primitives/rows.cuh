// Rows of KEY_WORDS words of key, least significant first, and PAYLOAD_WORDS (0 or 1) of payload.
#pragma once
#include "common.cuh"

struct Key {
  u64 word[KEY_WORDS];
};

struct Row {
  Key key;
#if PAYLOAD_WORDS
  u64 payload;
#endif
};

__device__ inline bool operator==(const Key& a, const Key& b) {
  bool equal = true;
#pragma unroll
  for (int i = 0; i < KEY_WORDS; i++) equal &= a.word[i] == b.word[i];
  return equal;
}

__device__ inline bool operator<(const Key& a, const Key& b) {
  bool less = a.word[0] < b.word[0];
#pragma unroll
  for (int i = 1; i < KEY_WORDS; i++) less = a.word[i] == b.word[i] ? less : a.word[i] < b.word[i];
  return less;
}

__device__ inline bool operator<(const Row& a, const Row& b) {
#if PAYLOAD_WORDS
  if (a.key == b.key) return a.payload < b.payload;
#endif
  return a.key < b.key;
}
