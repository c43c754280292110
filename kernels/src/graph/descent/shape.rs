//! The sizes of lists and teams, and the hashes that both devices use. `shape.cuh` has the same.

/// A neighbour is the ordered bits of its distance, and then its point. This is none.
pub(super) const EMPTY: u64 = u64::MAX;
/// A place of a team that has no member.
pub(super) const ABSENT: u32 = u32::MAX;
/// The proposals that a point can receive in a round.
pub(super) const INBOX: usize = 64;
/// A summary starts with the distance that a proposal must beat, and the point's squared norm.
pub(super) const HEADER: usize = 2;
/// Wider lists would fill their summaries, and cost more than an exact scan of millions of rows.
pub(super) const MOST_WIDTH: usize = 384;

/// Points take turns to call their teams. Teams overlap so much that a quarter of them find over half of
/// what all would, and the next quarter starts from better lists.
pub(super) const TURNS: u32 = 4;

/// An odd multiplier and its inverse, which shuffle the points that compete for a place in a team.
pub(super) const SCRAMBLE: u32 = 0x9e37_79b1;
pub(super) const UNSCRAMBLE: u32 = 0x0e8b_2f51;
const _: () = assert!(SCRAMBLE.wrapping_mul(UNSCRAMBLE) == 1);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Shape {
    /// The neighbours that a point keeps.
    pub width: usize,
    /// The points that are compared with each other. Reverse neighbours may take the second half.
    pub team: usize,
    /// The words of a summary.
    pub summary: usize,
}

impl Shape {
    /// The first shape for `k` neighbours.
    pub fn holding(k: usize) -> Self {
        Self::new((k + k / 2).max(32).next_multiple_of(16))
    }

    /// The shape to go on with once this one has stalled.
    pub fn wider(self) -> Option<Self> {
        (self.width < MOST_WIDTH).then(|| Self::new(2 * self.width))
    }

    fn new(width: usize) -> Self {
        let (team, summary) = match width {
            ..=48 => (64, 16),
            49..=80 => (96, 24),
            81.. => (128, 48),
        };
        Self {
            width: width.min(MOST_WIDTH),
            team,
            summary,
        }
    }

    /// How many of a list are measured to find its best `k`, as rounding may have swapped some.
    pub fn measured(self, k: usize) -> usize {
        k + (self.width - k) / 2
    }

    /// The memory that a point takes, but for its values.
    pub fn point_bytes(self) -> usize {
        8 * (self.width + INBOX) + 4 * (self.summary + self.team / 2)
    }

    /// The word of a summary in which a point with this hash is noted, and its bits there.
    pub fn probe(self, hash: u32) -> (usize, u32) {
        let word = HEADER + (((hash >> 16) as usize * (self.summary - HEADER)) >> 16);
        (word, 1 << (hash & 31) | 1 << (hash >> 5 & 31))
    }

    /// The member in `place` of a point's team: the point, a `reverse` neighbour, a neighbour, or
    /// failing those a neighbour's neighbour or any of the `points`. `neighbor(point, rank)` reads the lists.
    pub fn member(
        self,
        (point, place): (u32, usize),
        reverse: u32,
        (salt, points): (u32, usize),
        neighbor: impl Fn(u32, usize) -> u32,
    ) -> u32 {
        if place == 0 {
            return point;
        }
        if reverse != 0 {
            return reverse.wrapping_mul(UNSCRAMBLE) ^ salt;
        }
        let dice = hash(hash(point, salt), place as u32) as usize;
        let [first, second] = [dice & 0xffff, dice >> 16].map(|share| (share * self.width) >> 16);
        let rank = match self.width < self.team {
            true => place - 1,
            false => ((place - 1) * self.width + first) / (self.team - 1),
        };
        if rank < self.width && neighbor(point, rank) != ABSENT {
            return neighbor(point, rank);
        }
        match neighbor(point, first) {
            ABSENT => {
                ((u64::from((dice as u32).wrapping_mul(SCRAMBLE)) * points as u64) >> 32) as u32
            }
            near => neighbor(near, second),
        }
    }
}

pub(super) fn hash(value: u32, salt: u32) -> u32 {
    let mixed = (value ^ salt).wrapping_mul(SCRAMBLE);
    let mixed = (mixed ^ mixed >> 15).wrapping_mul(0x85eb_ca77);
    mixed ^ mixed >> 13
}

/// What the hashes of a step are salted with.
pub(super) fn salt(step: u32) -> u32 {
    hash(step, 0x5bd1_e995)
}

/// Where in an inbox a point with this hash is proposed.
pub(super) fn inbox_slot(hash: u32) -> usize {
    (hash >> 10) as usize % INBOX
}
