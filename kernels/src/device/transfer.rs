//! Copies between host and device, through pinned slabs. A thread fills or empties one slab while
//! the bus moves another; one thread manages only 8 GB/s, so large copies use several.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;

use bytemuck::Pod;
use cudarc::driver::result;
use rayon::prelude::*;

use super::fault::{self, Call};
use super::pinned::{SLAB_BYTES, Slab};
use super::stats::Counter;
use super::write_around::{STAGE_BYTES, fill_around, map_around};
use super::{Buffer, DevicePtr, Stream};
use crate::Result;

/// The slabs that one thread uses in turn.
const RING: usize = 2;
/// A thread is worth waking for this many slabs.
const SLABS_PER_THREAD: usize = 2;
const MOST_THREADS: usize = 16;
/// Up to this much goes in one copy from one thread, as the driver's calls would cost more than sharing saves.
const WHOLE_BYTES: usize = 1 << 20;
/// A copy too small to give every thread whole slabs goes in parts of at least this size.
const SMALLEST_PART_BYTES: usize = 256 << 10;
/// Short parts let the reads for one overlap the writes of the last.
const APPENDED_PART_BYTES: usize = 1 << 10;
/// The driver takes this much inline with the command, sooner than a slab could be sent.
const INLINE_BYTES: usize = 32 << 10;

impl Stream {
    /// A new buffer that holds `values`. The copy may still be under way; later work waits for it.
    pub fn upload<T: Pod + Sync>(&self, values: &[T]) -> Result<Buffer<T>> {
        let buffer = self.alloc(values.len())?;
        if size_of_val(values) <= INLINE_BYTES {
            self.copy_to_device(buffer.at(0), values)?;
        } else {
            self.upload_with(&buffer, 0..values.len(), 1, |start, slab| {
                slab.copy_from_slice(&values[start..][..slab.len()]);
            })?;
        }
        Ok(buffer)
    }

    /// A new buffer of `len` bytes, which `fill(start, slab)` writes as for [`Self::upload_with`].
    pub fn upload_filled(
        &self,
        len: usize,
        fill: impl Fn(usize, &mut [u8]) + Sync,
    ) -> Result<Buffer<u8>> {
        if len <= INLINE_BYTES {
            let mut bytes = vec![0; len];
            fill(0, &mut bytes);
            return self.upload(&bytes);
        }
        let buffer = self.alloc(len)?;
        self.upload_with(&buffer, 0..len, 1, fill).map(|()| buffer)
    }

    /// Writes `range` of `buffer` from values that `fill(start, slab)` gathers or converts straight
    /// into pinned memory, on several threads. `start` counts from the start of the range. It is a
    /// multiple of `row`, the values that belong together, as long as a slab holds one row.
    pub fn upload_with<T: Pod + Sync>(
        &self,
        buffer: &Buffer<T>,
        range: Range<usize>,
        row: usize,
        fill: impl Fn(usize, &mut [T]) + Sync,
    ) -> Result<()> {
        assert!(range.end <= buffer.len());
        let step = slab_len::<T>(range.len(), row);
        let share = thread_share(range.len(), step);
        let send = |stream: &Stream, first: usize| {
            let mut ring = Ring::default();
            let end = range.len().min(first + share);
            for start in (first..end).step_by(step) {
                let len = step.min(end - start);
                let slab = &mut ring.current(stream)?[..len];
                fill_around(slab, row, STAGE_BYTES, |offset, part| {
                    fill(start + offset, part)
                });
                ring.send::<T>(stream, buffer.at(range.start + start), len)?;
            }
            Ok(())
        };
        if range.len() <= share {
            return send(self, 0);
        }
        let lanes = self.lanes(range.len().div_ceil(share))?;
        let each = lanes.par_iter().enumerate();
        let sent = each.try_for_each(|(index, lane)| send(lane, index * share));
        self.join(&lanes).and(sent)
    }

    /// The whole buffer, once the work queued so far is done.
    pub fn download<T: Pod + Send + Sync>(&self, buffer: &Buffer<T>) -> Result<Vec<T>> {
        let mut values = bytemuck::zeroed_vec(buffer.len());
        self.download_into(buffer, 0, &mut values)?;
        Ok(values)
    }

    /// Fills `values` from `buffer`, starting at `start`, once the work queued so far is done.
    pub fn download_into<T: Pod + Send + Sync>(
        &self,
        buffer: &Buffer<T>,
        start: usize,
        values: &mut [T],
    ) -> Result<()> {
        assert!(start + values.len() <= buffer.len());
        let step = slab_len::<T>(values.len(), 1);
        let share = thread_share(values.len(), step);
        let fetch = |stream: &Stream, first: usize, values: &mut [T]| {
            let mut pending: VecDeque<(Slab, &mut [T])> = VecDeque::new();
            let land = |(mut slab, part): (Slab, &mut [T])| -> Result<Slab> {
                part.copy_from_slice(&slab.values(stream)?[..part.len()]);
                Ok(slab)
            };
            for (index, part) in values.chunks_mut(step).enumerate() {
                let mut slab = match index >= RING {
                    true => pending.pop_front().map(land),
                    false => None,
                }
                .unwrap_or_else(|| Slab::new(stream))?;
                let from = buffer.at(start + first + index * step);
                stream.copy_to_slab::<T>(&mut slab, from, part.len())?;
                pending.push_back((slab, part));
            }
            pending
                .into_iter()
                .try_for_each(|next| land(next).map(drop))
        };
        if values.len() <= share {
            return fetch(self, 0, values);
        }
        // One waiting thread is enough, and the pool's threads may have other work.
        self.synchronize()?;
        let lanes = self.lanes(values.len().div_ceil(share))?;
        let each = values.par_chunks_mut(share).zip(&lanes).enumerate();
        let fetched = each.try_for_each(|(index, (part, lane))| fetch(lane, index * share, part));
        self.join(&lanes).and(fetched)
    }

    /// Shows `read` a range of `buffer`, once the work queued so far is done. A range that fits a slab
    /// is read where it lands, which spares a copy and the faults of fresh pages.
    pub fn download_with<T: Pod + Send + Sync>(
        &self,
        buffer: &Buffer<T>,
        range: Range<usize>,
        read: impl FnOnce(&[T]),
    ) -> Result<()> {
        assert!(range.end <= buffer.len());
        if range.len() * size_of::<T>() > SLAB_BYTES {
            let mut values = bytemuck::zeroed_vec(range.len());
            self.download_into(buffer, range.start, &mut values)?;
            read(&values);
        } else {
            let mut slab = Slab::new(self)?;
            self.copy_to_slab::<T>(&mut slab, buffer.at(range.start), range.len())?;
            read(&slab.values(self)?[..range.len()]);
        }
        Ok(())
    }

    /// Streams that start where this one is now.
    fn lanes(&self, count: usize) -> Result<Vec<Stream>> {
        let lane = |_| {
            let lane = self.job().stream()?;
            lane.wait_for(self)?;
            Ok(lane)
        };
        (0..count).map(lane).collect()
    }

    fn join(&self, lanes: &[Stream]) -> Result<()> {
        lanes.iter().try_for_each(|lane| self.wait_for(lane))
    }

    /// `values` must be pageable, or in a slab that is then marked busy.
    fn copy_to_device<T: Pod>(&self, to: DevicePtr, values: &[T]) -> Result<()> {
        let raw = self.enter()?;
        fault::check(Call::Copy)?;
        self.job()
            .count(Counter::BytesToDevice, size_of_val(values));
        // SAFETY: callers check the range. The driver reads pageable memory before it returns.
        Ok(unsafe { result::memcpy_htod_async(to.0, values, raw) }?)
    }

    fn copy_to_slab<T: Pod>(&self, slab: &mut Slab, from: DevicePtr, len: usize) -> Result<()> {
        let values = &mut slab.values::<T>(self)?[..len];
        let raw = self.enter()?;
        fault::check(Call::Copy)?;
        self.job()
            .count(Counter::BytesFromDevice, size_of_val(values));
        // SAFETY: callers check the range, and the slab is not read until the copy is done.
        unsafe { result::memcpy_dtoh_async(values, from.0, raw) }?;
        slab.mark_busy(self)
    }
}

/// How many of `len` values go in each slab: whole rows, if one fits.
fn slab_len<T>(len: usize, row: usize) -> usize {
    let parts = if len * size_of::<T>() <= WHOLE_BYTES {
        1
    } else {
        MOST_THREADS * SLABS_PER_THREAD
    };
    let even = (len / parts).max(row) * size_of::<T>();
    let most = even.next_multiple_of(SMALLEST_PART_BYTES).min(SLAB_BYTES) / size_of::<T>();
    if (1..=most).contains(&row) {
        most / row * row
    } else {
        most
    }
}

/// The values that each thread copies.
fn thread_share(len: usize, step: usize) -> usize {
    let threads = rayon::current_num_threads().min(MOST_THREADS);
    len.div_ceil(step).div_ceil(threads).max(SLABS_PER_THREAD) * step
}

/// The slabs of one sending thread.
#[derive(Default)]
struct Ring {
    filling: Option<Slab>,
    sent: VecDeque<Slab>,
}

impl Ring {
    fn take(&mut self, stream: &Stream) -> Result<Slab> {
        let reused = match self.filling.take() {
            None if self.sent.len() == RING => self.sent.pop_front(),
            filling => filling,
        };
        reused.map_or_else(|| Slab::new(stream), Ok)
    }

    fn current<T: Pod>(&mut self, stream: &Stream) -> Result<&mut [T]> {
        let slab = self.take(stream)?;
        self.filling.insert(slab).values(stream)
    }

    fn send<T: Pod>(&mut self, stream: &Stream, to: DevicePtr, len: usize) -> Result<()> {
        let mut slab = self.take(stream)?;
        stream.copy_to_device(to, &slab.values::<T>(stream)?[..len])?;
        slab.mark_busy(stream)?;
        self.sent.push_back(slab);
        Ok(())
    }
}

/// Fills a buffer from many small pieces, which are gathered into slabs and sent as those fill.
pub struct Appender<T> {
    buffer: Buffer<T>,
    ring: Ring,
    sent: usize,
    staged: usize,
}

impl<T: Pod> Appender<T> {
    pub fn new(buffer: Buffer<T>) -> Self {
        Self {
            buffer,
            ring: Ring::default(),
            sent: 0,
            staged: 0,
        }
    }

    /// How many more values fit.
    pub fn room(&self) -> usize {
        self.buffer.len() - self.sent - self.staged
    }

    /// Adds `len` values, which `fill(start, slab)` writes in one or more pieces.
    pub fn append(&mut self, len: usize, mut fill: impl FnMut(usize, &mut [T])) -> Result<()> {
        self.write(len, |start, slab| {
            fill_around(slab, 1, APPENDED_PART_BYTES, |offset, part| {
                fill(start + offset, part)
            })
        })
    }

    fn write(&mut self, len: usize, mut fill: impl FnMut(usize, &mut [T])) -> Result<()> {
        assert!(len <= self.room());
        let mut start = 0;
        while start < len {
            let free = &mut self.ring.current(self.buffer.stream())?[self.staged..];
            let count = free.len().min(len - start);
            let is_full = count == free.len();
            fill(start, &mut free[..count]);
            start += count;
            self.staged += count;
            if is_full {
                self.send()?;
            }
        }
        Ok(())
    }

    /// The buffer, cut to what was appended.
    pub fn finish(mut self) -> Result<Buffer<T>> {
        if self.staged > 0 {
            self.send()?;
        }
        self.buffer.truncate(self.sent);
        Ok(self.buffer)
    }

    fn send(&mut self) -> Result<()> {
        let to = self.buffer.at(self.sent);
        self.ring.send::<T>(self.buffer.stream(), to, self.staged)?;
        self.sent += mem::take(&mut self.staged);
        Ok(())
    }
}

impl Appender<u64> {
    /// Adds each of `words`, mapped. This is quicker than [`Self::append`].
    pub fn append_mapped(&mut self, words: &[u64], map: impl Fn(u64) -> u64 + Copy) -> Result<()> {
        self.write(words.len(), |start, slab| {
            map_around(&words[start..][..slab.len()], slab, map)
        })
    }
}
