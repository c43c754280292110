//! Grouping, cutting, answering and merging on the GPU.

use std::collections::HashMap;

use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;

pub use super::cut::Cut;
use super::cut::scale;
use super::domain::read_key;
use super::knots::knot_words;
pub use super::merge::Merge;
use super::store::{Plan, Reduced, Task};
use super::{Digest, Domain, Spec};
use crate::Result;
use crate::device::{Argument, Buffer, Launch, Program, Source, Stream};
use crate::primitives::buckets::offsets_of;
use crate::primitives::group::{self, Counted, DevicePiece};
use crate::primitives::rows::{Layout, ROWS_HEADER};
use crate::primitives::sort::{self, Segments, sort_segments};

static SOURCE: Source = Source {
    name: "digest",
    code: include_str!("digest.cu"),
    headers: &[ROWS_HEADER],
};

const THREADS: usize = 256;
const WARP: usize = 32;
/// Merges go to the device in batches of about this many knots.
const BATCH_KNOTS: usize = 1 << 24;
/// Host work on results is handed to threads in runs of this many.
const RUN: usize = 4_096;

fn program(domain: Domain, layout: Layout) -> Program {
    let program = layout
        .program(&SOURCE)
        .define("FLOAT_KEYS", u8::from(domain == Domain::Float));
    // Both devices then round alike.
    program.option("--fmad=false")
}

/// What collecting needs.
pub(super) fn programs(domain: Domain, layout: Layout) -> [Program; 3] {
    [
        group::program(layout),
        sort::program(layout),
        program(domain, layout),
    ]
}

/// Does each group's task. Returns the results, and the rows that were kept, in order of group.
pub(super) fn reduce(
    stream: &Stream,
    spec: &Spec,
    counted: &Counted,
    plan: &Plan,
) -> Result<(Reduced, DevicePiece)> {
    let counts = counted.counts();
    let (mut offsets, mut is_chosen) = (vec![0], vec![false; counts.len()]);
    let (mut cuts, mut cut_groups, mut answer_segments) = (Vec::new(), Vec::new(), Vec::new());
    let mut reduced = Reduced::default();
    for (group, &count) in counts.iter().enumerate().filter(|(_, count)| **count > 0) {
        let segment = offsets.len() - 1;
        match (plan.task)(group, count as usize) {
            Task::Keep => continue,
            Task::Cut(cut) => {
                cuts.push((segment, cut));
                cut_groups.push(group as u32);
            }
            Task::Answer => {
                answer_segments.push(segment as u32);
                reduced.answered.push(group as u32);
            }
        }
        is_chosen[group] = true;
        offsets.push(offsets[segment] + count);
    }
    let (rows, kept) = counted.scatter(&is_chosen)?;
    let sorted = Sorted::new(stream, spec.domain, spec.layout(), rows, offsets)?;
    if !answer_segments.is_empty() && !spec.fractions().is_empty() {
        reduced.answers = sorted.percentiles(&answer_segments, spec.fractions())?;
    }
    if !cuts.is_empty() {
        let digests = sorted.cut(&cuts, spec.wants_centres())?.download()?;
        reduced.digests = cut_groups.into_iter().zip(digests).collect();
    }
    Ok((reduced, kept))
}

/// Segments of rows on the device, each sorted and none empty.
pub struct Sorted<'a> {
    stream: &'a Stream,
    domain: Domain,
    program: Program,
    rows: Buffer<u64>,
    segments: Segments,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct CutJob {
    first_knot: u64,
    start: u32,
    len: u32,
    centroids: u32,
    resolution: u32,
    scale: u32,
    index: u32,
}

impl CutJob {
    /// Room for the most knots there can be, which saves a pass that counts them.
    fn slots(&self) -> usize {
        self.len.min(self.resolution + 1) as usize
    }
}

impl<'a> Sorted<'a> {
    /// Sorts the segments that `offsets` delimit.
    pub fn new(
        stream: &'a Stream,
        domain: Domain,
        layout: Layout,
        rows: Buffer<u64>,
        offsets: Vec<u32>,
    ) -> Result<Self> {
        assert!(layout.key_words == domain.words() && offsets.is_sorted_by(|a, b| a < b));
        let segments = Segments::new(stream, offsets)?;
        sort_segments(stream, layout, &rows, &segments)?;
        let program = program(domain, layout);
        let sorted = Self {
            stream,
            domain,
            program,
            rows,
            segments,
        };
        if layout.payload_words > 0 {
            let count = sorted.segments.count();
            let launch = Launch::new(count, block_for(sorted.segments.end() / count.max(1) / 4));
            // SAFETY: the sort checked that the segments lie within the rows.
            unsafe {
                sorted.launch(
                    "sum_weights",
                    launch,
                    &[&sorted.rows, sorted.segments.offsets()],
                )
            }?;
        }
        Ok(sorted)
    }

    /// The exact percentiles of the `chosen` segments.
    fn percentiles(&self, chosen: &[u32], fractions: &[f64]) -> Result<Vec<u64>> {
        let (stream, domain, words) = (self.stream, self.domain, self.domain.words());
        let (segments, count) = (self.segments.count(), fractions.len());
        let stride = (2 * words + 1) * count;
        let (brackets, fractions) = (
            stream.alloc::<u64>(segments * stride)?,
            stream.upload(fractions)?,
        );
        let arguments: [&dyn Argument; _] = [
            &self.rows,
            self.segments.offsets(),
            &(segments as u64),
            &fractions,
            &(count as u64),
            &brackets,
        ];
        // SAFETY: no segment is empty, and there is a bracket for each segment and fraction.
        unsafe {
            self.launch(
                "bracket",
                Launch::covering(segments * count, THREADS),
                &arguments,
            )
        }?;
        let brackets = stream.download(&brackets)?;
        let interpolate = |chosen: &[u32]| {
            let mut values = Vec::with_capacity(chosen.len() * count * words);
            for &segment in chosen {
                for bracket in
                    brackets[segment as usize * stride..][..stride].chunks_exact(2 * words + 1)
                {
                    let (low, high) = (
                        read_key(&bracket[..words]),
                        read_key(&bracket[words..2 * words]),
                    );
                    let key = domain.interpolate(low, high, f64::from_bits(bracket[2 * words]));
                    domain.decode(key, &mut values);
                }
            }
            values
        };
        Ok(chosen
            .par_chunks(RUN)
            .map(interpolate)
            .collect::<Vec<_>>()
            .concat())
    }

    /// Queues the digest of each listed segment.
    pub fn cut(&self, cuts: &[(usize, Cut)], centres: bool) -> Result<Knots<'a>> {
        let stream = self.stream;
        let (mut scales, mut scale_starts, mut slots) = (Vec::new(), HashMap::new(), 0);
        let mut jobs = Vec::with_capacity(cuts.len());
        for (index, &(segment, cut)) in cuts.iter().enumerate() {
            assert!(cut.centroids <= cut.resolution);
            let (start, len) = self.segments.get(segment);
            let scale = *scale_starts.entry(cut.resolution).or_insert_with(|| {
                scales.extend_from_slice(&scale(cut.resolution));
                scales.len() as u32 - cut.resolution - 1
            });
            let (centroids, resolution, index) = (cut.centroids, cut.resolution, index as u32);
            jobs.push(CutJob {
                first_knot: slots as u64,
                start,
                len,
                centroids,
                resolution,
                scale,
                index,
            });
            slots += jobs[index as usize].slots();
        }
        let knots = Knots {
            stream,
            domain: self.domain,
            words: stream.zeros(slots * knot_words(self.domain))?,
            counts: stream.alloc(jobs.len())?,
            jobs,
        };
        let (list, scales) = (stream.upload(&knots.jobs)?, stream.upload(&scales)?);
        let launch = Launch::new(list.len(), block_for(slots / list.len().max(1) / 2));
        // SAFETY: each job's rows are a segment, and it has slots for all the knots it can make.
        unsafe {
            self.launch(
                "cut",
                launch,
                &[&self.rows, &list, &scales, &knots.words, &knots.counts],
            )
        }?;
        if centres {
            for (jobs, gaps) in knots.batches(|job| job.len > job.centroids)? {
                let launch = Launch::covering(jobs.len() * gaps * WARP, THREADS);
                let arguments: [&dyn Argument; _] = [
                    &self.rows,
                    &jobs,
                    &(jobs.len() as u64),
                    &(gaps as u64),
                    &knots.counts,
                    &knots.words,
                ];
                // SAFETY: the kernel reads only the knots that `cut` counted, and their rows.
                unsafe { self.launch("centres", launch, &arguments) }?;
            }
        }
        Ok(knots)
    }

    unsafe fn launch(&self, name: &str, launch: Launch, arguments: &[&dyn Argument]) -> Result<()> {
        // SAFETY: the caller's.
        unsafe {
            self.stream
                .launch(self.stream.kernel(&self.program, name)?, launch, arguments)
        }
    }
}

/// A block of about this many threads.
fn block_for(threads: usize) -> usize {
    threads.next_power_of_two().clamp(WARP, 1_024)
}

/// Digests on the device.
pub struct Knots<'a> {
    stream: &'a Stream,
    domain: Domain,
    jobs: Vec<CutJob>,
    words: Buffer<u64>,
    counts: Buffer<u32>,
}

impl Knots<'_> {
    pub fn download(&self) -> Result<Vec<Digest>> {
        let (words, counts) = (
            self.stream.download(&self.words)?,
            self.stream.download(&self.counts)?,
        );
        let stride = knot_words(self.domain);
        let digest = |(job, &count): (&CutJob, &u32)| Digest {
            words: words[job.first_knot as usize * stride..][..count as usize * stride].to_vec(),
            ..Digest::empty(self.domain, job.centroids, 0)
        };
        Ok(self
            .jobs
            .par_iter()
            .zip(&counts)
            .with_min_len(RUN / 16)
            .map(digest)
            .collect())
    }

    /// The chosen jobs in batches of similar size, each with the most slots of any in it. A kernel
    /// can then give every job of a batch the same number of threads without wasting half.
    fn batches(&self, chosen: impl Fn(&CutJob) -> bool) -> Result<Vec<(Buffer<CutJob>, usize)>> {
        let class = |job: &CutJob| job.slots().ilog2();
        let mut jobs: Vec<CutJob> = self.jobs.iter().copied().filter(chosen).collect();
        jobs.sort_by_key(class);
        let upload = |batch: &[CutJob]| {
            let slots = batch.iter().map(CutJob::slots).max().unwrap_or(0);
            Ok((self.stream.upload(batch)?, slots))
        };
        jobs.chunk_by(|a, b| class(a) == class(b))
            .map(upload)
            .collect()
    }
}

/// The result of each merge.
pub(super) fn merge(stream: &Stream, mut merges: &[&Merge], centres: bool) -> Result<Vec<Digest>> {
    let mut results = Vec::with_capacity(merges.len());
    while let Some(first) = merges.first() {
        // The sources, the results at worst, and the two arrays that sort them.
        let knot_bytes = 4 * 8 * knot_words(first.sources[0].domain);
        let mut room = BATCH_KNOTS.min(stream.available_memory() / knot_bytes);
        let mut fits = |merge: &&&Merge| {
            room.checked_sub(merge.knots())
                .map(|left| room = left)
                .is_some()
        };
        let batch;
        (batch, merges) = merges.split_at(merges.iter().take_while(&mut fits).count().max(1));
        results.extend(Sources::upload(stream, batch)?.merge(centres)?.download()?);
    }
    Ok(results)
}

/// The digests of some merges, on the device.
pub struct Sources<'a> {
    stream: &'a Stream,
    domain: Domain,
    knots: Buffer<u64>,
    /// Where each digest's knots start, where each merge's digests do, and its knots.
    starts: Buffer<u32>,
    firsts: Buffer<u32>,
    offsets: Vec<u32>,
    cuts: Vec<(usize, Cut)>,
}

impl<'a> Sources<'a> {
    /// There must be at least one merge, with fewer than 2^31 knots in all.
    pub fn upload(stream: &'a Stream, merges: &[&Merge]) -> Result<Self> {
        let digests: Vec<&Digest> = merges.iter().flat_map(|merge| &merge.sources).collect();
        let (domain, stride) = (digests[0].domain, knot_words(digests[0].domain));
        let starts = offsets_of(
            &digests
                .iter()
                .map(|digest| digest.len())
                .collect::<Vec<_>>(),
        );
        let firsts = offsets_of(
            &merges
                .iter()
                .map(|merge| merge.sources.len())
                .collect::<Vec<_>>(),
        );
        assert!(starts[digests.len()] <= i32::MAX as usize);
        let knots = stream.alloc(starts[digests.len()] * stride)?;
        stream.upload_with(&knots, 0..knots.len(), stride, |start, mut slab| {
            let mut index = starts.partition_point(|&knot| knot * stride <= start) - 1;
            let mut words = &digests[index].words[start - starts[index] * stride..];
            while words.len() < slab.len() {
                let head;
                (head, slab) = slab.split_at_mut(words.len());
                head.copy_from_slice(words);
                index += 1;
                words = &digests[index].words;
            }
            slab.copy_from_slice(&words[..slab.len()]);
        })?;
        let narrow = |offsets: &[usize]| {
            offsets
                .iter()
                .map(|&offset| offset as u32)
                .collect::<Vec<_>>()
        };
        Ok(Self {
            stream,
            domain,
            knots,
            starts: stream.upload(&narrow(&starts))?,
            firsts: stream.upload(&narrow(&firsts))?,
            offsets: firsts.iter().map(|&first| starts[first] as u32).collect(),
            cuts: merges.iter().map(|merge| merge.cut).enumerate().collect(),
        })
    }

    /// Queues the merges.
    pub fn merge(&self, centres: bool) -> Result<Knots<'a>> {
        let (stream, layout) = (self.stream, Layout::new(self.domain.words(), 1));
        let count = self.knots.len() / knot_words(self.domain);
        let rows = stream.alloc::<u64>(count * layout.words())?;
        let weigh = stream.kernel(&program(self.domain, layout), "weigh_knots")?;
        // SAFETY: there is a row for each knot.
        unsafe {
            stream.launch(
                weigh,
                Launch::covering(count, THREADS),
                &[&self.knots, &(count as u64), &rows],
            )
        }?;
        let sorted = Sorted::new(stream, self.domain, layout, rows, self.offsets.clone())?;
        let merged = sorted.cut(&self.cuts, false)?;
        for (jobs, slots) in merged.batches(|_| true)? {
            let arguments: [&dyn Argument; _] = [
                &self.knots,
                &self.starts,
                &self.firsts,
                &jobs,
                &(jobs.len() as u64),
                &(slots as u64),
                &merged.counts,
                &u32::from(centres),
                &merged.words,
            ];
            // SAFETY: job i is merge i, and the kernel touches only the knots that `cut` counted.
            unsafe {
                sorted.launch(
                    "recount",
                    Launch::covering(jobs.len() * slots, 64),
                    &arguments,
                )
            }?;
        }
        Ok(merged)
    }
}
