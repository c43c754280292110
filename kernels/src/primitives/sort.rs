//! Sorting each segment of an array of rows, on the GPU.

use std::cmp::Reverse;

use bytemuck::{Pod, Zeroable};

use super::rows::{Layout, ROWS_HEADER};
use crate::Result;
use crate::device::{Buffer, Launch, Program, Source, Stream};

static SOURCE: Source = Source {
    name: "sort",
    code: include_str!("sort.cu"),
    headers: &[ROWS_HEADER],
};

const THREADS: usize = 256;
const WARP: usize = 32;

/// Consecutive ranges of rows, known to both devices. Segment i is `offsets[i]..offsets[i + 1]`.
pub struct Segments {
    offsets: Vec<u32>,
    on_device: Buffer<u32>,
}

impl Segments {
    pub fn new(stream: &Stream, offsets: Vec<u32>) -> Result<Self> {
        assert!(!offsets.is_empty() && offsets.is_sorted());
        Ok(Self {
            on_device: stream.upload(&offsets)?,
            offsets,
        })
    }

    pub fn count(&self) -> usize {
        self.offsets.len() - 1
    }

    /// Where the last segment ends.
    pub fn end(&self) -> usize {
        self.offsets[self.count()] as usize
    }

    /// The start and the length of one.
    pub fn get(&self, index: usize) -> (u32, u32) {
        let start = self.offsets[index];
        (start, self.offsets[index + 1] - start)
    }

    pub fn offsets(&self) -> &Buffer<u32> {
        &self.on_device
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Tile {
    start: u32,
    len: u32,
    offset: u32,
    passes: u32,
}

/// The rows that a thread holds: as many as leave a tile at 30 KB.
fn items(layout: Layout) -> usize {
    (15 / layout.words() - 1) | 1
}

pub fn program(layout: Layout) -> Program {
    let program = layout.program(&SOURCE).define("THREADS", THREADS);
    program.define("ITEMS", items(layout))
}

/// Sorts each segment in place. Segments of thousands of rows need a spare copy of the array.
pub fn sort_segments(
    stream: &Stream,
    layout: Layout,
    rows: &Buffer<u64>,
    segments: &Segments,
) -> Result<()> {
    assert!(segments.end() * layout.words() <= rows.len());
    let (program, items) = (program(layout), items(layout));
    let kernel = |name| stream.kernel(&program, name);
    let (mut for_threads, mut for_warps, mut tiles) = (false, false, Vec::new());
    for (start, len) in (0..segments.count()).map(|index| segments.get(index)) {
        let size = len as usize;
        for_threads |= size > 1 && size <= items;
        for_warps |= size > items && size <= WARP * items;
        if size > WARP * items {
            let passes = size.div_ceil(THREADS * items).next_power_of_two().ilog2();
            tiles.extend((0..len).step_by(THREADS * items).map(|offset| Tile {
                start,
                len,
                offset,
                passes,
            }));
        }
    }
    let count = segments.count();
    for (needed, name, team) in [
        (for_threads, "sort_by_thread", 1),
        (for_warps, "sort_by_warp", WARP),
    ] {
        if needed {
            let launch = Launch::covering(count * team, THREADS);
            // SAFETY: the offsets ascend and end within `rows`.
            unsafe {
                stream.launch(
                    kernel(name)?,
                    launch,
                    &[rows, segments.offsets(), &(count as u64)],
                )
            }?;
        }
    }
    if tiles.is_empty() {
        return Ok(());
    }

    // Each pass then works on a prefix of the list, and a segment's tiles stay together.
    tiles.sort_by_key(|tile| Reverse(tile.passes));
    let passes = tiles[0].passes;
    let spare = stream.alloc::<u64>(if passes > 0 { rows.len() } else { 0 })?;
    let splits = stream.alloc::<u32>(tiles.len())?;
    let list = stream.upload(&tiles)?;
    let (find, merge) = (kernel("find_splits")?, kernel("merge_tiles")?);
    // SAFETY: every tile lies within `rows`, `spare` is as long if any tile uses it, and `splits`
    // has a place for each tile.
    unsafe {
        let launch = Launch::new(tiles.len(), THREADS);
        stream.launch(kernel("sort_tiles")?, launch, &[rows, &spare, &list])?;
        for pass in 0..passes {
            let count = tiles.partition_point(|tile| tile.passes > pass);
            let launch = Launch::covering(count, 64);
            stream.launch(
                find,
                launch,
                &[rows, &spare, &list, &(count as u64), &pass, &splits],
            )?;
            let launch = Launch::new(count, THREADS);
            stream.launch(merge, launch, &[rows, &spare, &list, &pass, &splits])?;
        }
    }
    Ok(())
}
