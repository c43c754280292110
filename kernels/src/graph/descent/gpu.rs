//! NN-Descent on the GPU. Between the seeds and the result, only the sample's lists leave the device.

use bytemuck::{Pod, Zeroable};

use super::seeds::Seeds;
use super::shape::{HEADER, INBOX, MOST_WIDTH, SCRAMBLE, Shape, TURNS, UNSCRAMBLE, salt};
use super::{Engine, Space};
use crate::Result;
use crate::device::{Buffer, DevicePtr, Launch, Program, Source, Stream};
use crate::distance::Metric;
use crate::distance::gpu::{METRICS_HEADER, PAIR_HEADER, TileFormat};
use crate::neighbors::{Match, Placed};
use crate::primitives::product::{self, Product};
use crate::vectors::Element;

static LISTS: Source = source("descent_lists", include_str!("lists.cu"));
static POINTS: Source = source("descent_points", include_str!("points.cu"));
static JOIN: Source = source("descent_join", include_str!("join.cu"));

/// The warps of a block in which each owns a point.
const WARPS: usize = 4;
const THREADS: usize = 32 * WARPS;

const fn source(name: &'static str, code: &'static str) -> Source {
    Source {
        name,
        code,
        headers: &[
            PAIR_HEADER,
            METRICS_HEADER,
            product::HEADER,
            ("select.cuh", include_str!("../../primitives/select.cuh")),
            ("points.cuh", include_str!("points.cuh")),
            ("shape.cuh", include_str!("shape.cuh")),
        ],
    }
}

/// What the images of rows are made of.
#[derive(Clone, Copy)]
pub(super) struct Format {
    pub metric: Metric,
    pub element: Element,
    pub dim: usize,
    pub is_half: bool,
}

impl Format {
    pub fn is_product(self) -> bool {
        self.metric.is_product()
    }

    fn tiles(self) -> TileFormat {
        TileFormat::new(self.metric, self.dim, [self.element; 2])
    }

    fn image_bytes(self) -> usize {
        match self.is_product() {
            true => (self.dim * if self.is_half { 2 } else { 4 }).next_multiple_of(32),
            false => self.tiles().row_bytes(),
        }
    }

    /// The device memory that a point takes, with room to upload its row.
    pub fn point_bytes(self, shape: Shape) -> usize {
        self.dim * self.element.size() + self.image_bytes() + shape.point_bytes() + 16
    }

    fn specialise(self, source: &'static Source) -> Program {
        let program = match self.is_product() {
            true => Program::new(source)
                .define("METRIC", self.metric.cuda_type())
                .define("WORD", if self.is_half { "u32" } else { "float" }),
            false => self.tiles().specialise(Program::new(source)),
        };
        program
            .define("ELEMENT", self.element.cuda_type())
            .define("IS_PRODUCT", u8::from(self.is_product()))
            .define("DOT", u8::from(self.metric == Metric::Dot))
            .define("HALF", u8::from(self.is_half))
    }

    /// The programs for the rows, for the join and for the lists.
    fn programs(self, shape: Shape) -> [Program; 3] {
        let shaped = |program: Program| {
            program
                .define("TEAM", shape.team)
                .define("SUMMARY", shape.summary)
                .define("HEADER", HEADER)
                .define("INBOX", INBOX)
                .define("TURNS", TURNS)
                .define("SCRAMBLE", format!("{SCRAMBLE}u"))
                .define("UNSCRAMBLE", format!("{UNSCRAMBLE}u"))
        };
        let lanes = if self.dim < 16 { 1 } else { 8 };
        [
            Product::Portable
                .specialise(self.specialise(&POINTS))
                .define("ROW_LANES", lanes)
                .define("WARPS", WARPS)
                .define("MOST_WIDTH", MOST_WIDTH),
            shaped(self.specialise(&JOIN)),
            shaped(Program::new(&LISTS).define("WARPS", WARPS)),
        ]
    }
}

pub(crate) fn programs() -> Vec<Program> {
    let cases = [
        (Metric::Cosine, Element::F16, true, 100),
        (Metric::Dot, Element::F32, false, 10),
        (Metric::Kl, Element::F64, false, 10),
        (Metric::Jaccard, Element::U8, false, 50),
    ];
    let programs = |(metric, element, is_half, k)| {
        let format = Format {
            metric,
            element,
            dim: 100,
            is_half,
        };
        format.programs(Shape::holding(k))
    };
    cases.into_iter().flat_map(programs).collect()
}

/// The struct of `shape.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct State {
    arrays: [DevicePtr; 4],
    points: u32,
    width: u32,
    salt: u32,
    padding: u32,
}

/// The struct of `points.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Points {
    values: DevicePtr,
    picks: DevicePtr,
    images: DevicePtr,
    p: f64,
    dim: u32,
    chunks: u32,
}

/// The struct of `points.cu`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Measuring {
    lists: DevicePtr,
    sources: DevicePtr,
    numbers: DevicePtr,
    radius: f64,
    count: u32,
    width: u32,
    measured: u32,
    k: u32,
}

pub(super) struct Gpu<'a> {
    stream: Stream,
    format: Format,
    shape: Shape,
    programs: [Program; 3],
    steps: u32,
    rows: Placed<'a>,
    numbers: Buffer<u32>,
    images: Buffer<u8>,
    norms: Buffer<f32>,
    lists: Buffer<u64>,
    inboxes: Buffer<u64>,
    summaries: Buffer<u32>,
    reverse: Buffer<u32>,
}

impl<'a> Gpu<'a> {
    pub fn new(stream: &Stream, space: &'a Space<'a>, shape: Shape) -> Result<Self> {
        let (format, len) = (space.format, space.points.len());
        let programs = format.programs(shape);
        stream.load(&programs)?;
        let rows = Placed::new(stream, &space.points.rows(), format.dim)?;
        let stream = rows.stream().clone();
        let engine = Self {
            format,
            shape,
            programs,
            steps: 0,
            rows,
            numbers: stream.upload(&space.points.numbers)?,
            images: stream.alloc(len * format.image_bytes())?,
            norms: stream.alloc(len)?,
            lists: stream.alloc(len * shape.width)?,
            inboxes: stream.alloc(len * INBOX)?,
            summaries: stream.alloc(len * shape.summary)?,
            reverse: stream.zeros(len * shape.team / 2)?,
            stream,
        };
        let stream = &engine.stream;
        stream.fill_bytes(&engine.lists, 0xff)?;
        stream.fill_bytes(&engine.inboxes, 0xff)?;
        // SAFETY: there is a warp for each point, and the centre has a value for each of a row's.
        unsafe {
            stream.launch(
                stream.kernel(&engine.programs[0], "pack")?,
                Launch::covering(32 * len, THREADS),
                &[
                    &engine.points(),
                    &(len as u32),
                    &stream.upload(&space.frame.centre)?,
                    &space.frame.scale,
                    &engine.norms,
                ],
            )
        }?;
        engine.merge().map(|()| engine)
    }

    fn state(&self) -> State {
        State {
            arrays: [
                self.lists.at(0),
                self.inboxes.at(0),
                self.summaries.at(0),
                self.reverse.at(0),
            ],
            points: self.norms.len() as u32,
            width: self.shape.width as u32,
            salt: salt(self.steps),
            padding: 0,
        }
    }

    fn points(&self) -> Points {
        Points {
            values: self.rows.values(),
            picks: self.rows.picks.at(0),
            images: self.images.at(0),
            p: self.format.metric.p().unwrap_or(0.0),
            dim: self.format.dim as u32,
            chunks: (self.format.image_bytes() / 16) as u32,
        }
    }

    fn merge(&self) -> Result<()> {
        let kernel = self.stream.kernel(&self.programs[2], "merge")?;
        let launch = Launch::covering(32 * self.norms.len(), THREADS);
        // SAFETY: the state's arrays have the program's shape.
        unsafe { (self.stream).launch(kernel, launch, &[&self.state(), &self.norms]) }
    }

    /// Joins the runs of `seeds`, an order of all the points, or else the teams whose turn it is.
    fn step(&mut self, seeds: Option<&[u32]>, turn: u32) -> Result<()> {
        let (stream, state, len) = (&self.stream, self.state(), self.norms.len());
        let seeds = seeds.map(|seeds| stream.upload(seeds)).transpose()?;
        let (teams, members) = match &seeds {
            Some(seeds) => (len.div_ceil(self.shape.team), seeds.at(0)),
            None => (
                (len - turn as usize).div_ceil(TURNS as usize),
                DevicePtr::default(),
            ),
        };
        // SAFETY: the state's arrays have the programs' shape, and the seeds name each point once.
        unsafe {
            if seeds.is_none() {
                let launch = Launch::covering(self.lists.len(), THREADS);
                let kernel = stream.kernel(&self.programs[2], "reverse")?;
                stream.launch(kernel, launch, &[&state, &turn])?;
            }
            stream.launch(
                stream.kernel(&self.programs[1], "join")?,
                Launch::new(teams, 2 * self.shape.team),
                &[&state, &self.points(), &members, &turn],
            )?;
        }
        self.steps += 1;
        self.merge()
    }
}

impl Engine for Gpu<'_> {
    fn seed(&mut self, seeds: &Seeds) -> Result<()> {
        seeds
            .runs()
            .try_for_each(|order| self.step(Some(&order), 0))
    }

    fn round(&mut self, turn: u32) -> Result<()> {
        self.step(None, turn)
    }

    fn widen(&mut self, shape: Shape) -> Result<bool> {
        let (stream, len) = (self.stream.clone(), self.norms.len());
        if len * (shape.point_bytes() - 8 * INBOX) > stream.available_memory() {
            return Ok(false);
        }
        self.programs = self.format.programs(shape);
        stream.load(&self.programs)?;
        self.summaries = stream.alloc(len * shape.summary)?;
        self.reverse = stream.zeros(len * shape.team / 2)?;
        let narrow = std::mem::replace(&mut self.lists, stream.alloc(len * shape.width)?);
        let width = std::mem::replace(&mut self.shape, shape).width as u32;
        let kernel = stream.kernel(&self.programs[2], "widen")?;
        let launch = Launch::covering(self.lists.len(), THREADS);
        // SAFETY: both sets of lists have the widths that are given.
        unsafe { stream.launch(kernel, launch, &[&self.state(), &narrow, &width]) }?;
        self.merge().map(|()| true)
    }

    fn measure(&self, sources: &[u32], radius: f64, found: &mut [Match]) -> Result<Vec<u32>> {
        let k = found.len() / sources.len();
        let stream = &self.stream;
        let (counts, matches) = (
            stream.alloc(sources.len())?,
            stream.zeros(sources.len() * k)?,
        );
        let sources = stream.upload(sources)?;
        let job = Measuring {
            lists: self.lists.at(0),
            sources: sources.at(0),
            numbers: self.numbers.at(0),
            radius,
            count: sources.len() as u32,
            width: self.shape.width as u32,
            measured: self.shape.measured(k) as u32,
            k: k as u32,
        };
        // SAFETY: the sources are points, and each has room for k matches.
        unsafe {
            stream.launch(
                stream.kernel(&self.programs[0], "measure")?,
                Launch::covering(32 * sources.len(), THREADS),
                &[&self.points(), &job, &counts, &matches],
            )
        }?;
        stream.download_into(&matches, 0, found)?;
        stream.download(&counts)
    }
}
