//! Two streams over a model of TCP whose connections are cut anywhere, any number of times.

mod wire;

use std::collections::BTreeMap;

use allfold_transport_core::PAYLOAD_ALIGN;

use self::wire::{End, RESET, Wire};
use super::*;
use crate::frame::{HEADER_LEN, MAX_WIRE_LEN};
use crate::inbox::Inbox;

#[derive(Default)]
struct Rank {
    stream: Stream<End>,
    inbox: Inbox,
    pool: Pool,
    /// The length of each frame that it has sent.
    sent: Vec<usize>,
    claimed: Option<(usize, NonNull<u8>)>,
    received: usize,
    /// The sources that the stream may still read, by their frames' numbers.
    lent: BTreeMap<u64, Vec<u8>>,
    /// Those that it may not, which are overwritten.
    freed: Vec<Vec<u8>>,
}

fn payload(number: usize, len: usize) -> Vec<u8> {
    let cycle = Vec::from_iter((0..251).map(|at| (at + 7 * number) as u8));
    let mut bytes = cycle.repeat(len / cycle.len() + 1);
    bytes.truncate(len);
    bytes
}

impl Rank {
    fn has_room(&self) -> bool {
        self.stream.is_up() && !self.stream.is_blocked()
    }

    fn header(&self) -> Header {
        Header { stamp: self.sent.len() as u64, ..Header::default() }
    }

    fn send(&mut self, len: usize) {
        let (header, source) = (self.header(), payload(self.sent.len(), len));
        // SAFETY: `lent` keeps the source until its loan has ended.
        let loan = unsafe { Loan::new(Ticket(header.stamp), &source) };
        if self.stream.send(&header, &source, loan, &mut self.pool) {
            self.lent.insert(header.stamp, source);
        }
        self.sent.push(len);
        self.claimed = None;
    }

    fn end_loan(&mut self, may_copy: bool) -> bool {
        self.stream.end_loan(may_copy).map(|ticket| self.free(ticket)).is_some()
    }

    fn free(&mut self, ticket: Ticket) {
        let mut source = self.lent.remove(&ticket.0).expect("it was lent");
        source.fill(0xEE);
        self.freed.push(source);
        assert_eq!(self.stream.has_loans(), !self.lent.is_empty());
    }

    fn claim(&mut self, len: usize) {
        let slot = self.stream.claim(len, &mut self.pool);
        assert!(slot.addr().get().is_multiple_of(PAYLOAD_ALIGN));
        match self.claimed.replace((len, slot)) {
            Some((before, same)) if before == len => assert_eq!(slot, same),
            // SAFETY: the stream has just lent this many bytes.
            _ => unsafe { slot.as_ptr().copy_from(payload(self.sent.len(), len).as_ptr(), len) },
        }
    }

    fn commit(&mut self) {
        if let Some((len, _)) = self.claimed.take() {
            self.stream.commit(&self.header(), &mut self.pool);
            self.sent.push(len);
        }
    }

    /// Takes one frame, which must be the next of those that the peer has `sent`.
    fn take(&mut self, sent: &[usize]) -> bool {
        let frame = self.inbox.peek(0, &mut self.pool, |into| self.stream.read(into));
        self.stream.settle(&mut self.pool);
        let Some(frame) = frame.ok().expect("a length is garbled") else { return false };
        assert_eq!((frame.header.stamp, frame.len), (self.received as u64, sent[self.received]));
        // SAFETY: the inbox lends the payload until the release below.
        let bytes = unsafe { std::slice::from_raw_parts(frame.payload.as_ptr(), frame.len) };
        assert!(bytes == payload(self.received, frame.len));
        self.inbox.release(&mut self.pool);
        self.received += 1;
        true
    }

    fn kept(&self) -> usize {
        (self.stream.backlog.end() - self.stream.backlog.start()) as usize
    }

    /// How many of the pool's buffers are out.
    fn borrowed(&mut self) -> usize {
        let (made, mut taken) = (self.pool.made(), Vec::new());
        while self.pool.made() == made {
            taken.push(self.pool.take());
        }
        let spare = taken.len() - 1;
        taken.into_iter().for_each(|buffer| self.pool.put(buffer));
        made - spare
    }
}

/// Gives both ranks a new connection, and brings it up.
fn connect(ranks: &mut [Rank; 2], capacity: usize) -> Wire {
    let wire = Wire::new(capacity);
    for (side, rank) in ranks.iter_mut().enumerate() {
        rank.stream.attach(wire.end(side), &mut rank.pool);
        assert!(rank.stream.is_held() && rank.stream.connection().is_some());
        rank.stream.resume(&mut rank.pool);
        assert!(!rank.stream.is_held() && !rank.stream.is_up());
    }
    for (side, rank) in ranks.iter_mut().enumerate() {
        wire.carry(1 - side, POSITION_LEN);
        rank.stream.resume(&mut rank.pool);
    }
    wire
}

fn pair(capacity: usize) -> ([Rank; 2], Wire) {
    let mut ranks = Default::default();
    let wire = connect(&mut ranks, capacity);
    (ranks, wire)
}

struct Random(u64);

impl Random {
    /// SplitMix64.
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        (mixed ^ mixed >> 31) as usize % bound
    }

    /// As likely to be short as long.
    fn len(&mut self, most: usize) -> usize {
        let bits = self.below(most.ilog2() as usize + 3);
        self.below(1 << bits).min(most)
    }
}

/// How often the rare cases came up.
#[derive(Default, Debug)]
struct Seen {
    resent: usize,
    saved: usize,
    cut_in_position: usize,
    claim_cut: usize,
    loan_cut: usize,
    left_drained: usize,
}

fn run(seed: u64, seen: &mut Seen) {
    let mut random = Random(seed);
    let longest = [100, 9000, MAX_PAYLOAD][random.below(3)];
    let capacity = POSITION_LEN + [300, 20_000, 1 << 20][random.below(3)].min(8 * longest);
    let (mut ranks, wire) = pair(capacity);
    // Each rank's newest connection is the last of those that it has attached.
    let (mut wires, mut attached, calm) = (vec![wire], [0, 0], 1 + random.below(8));
    for _ in 0..600 {
        let side = random.below(2);
        let [rank, other] = ranks.get_disjoint_mut([side, 1 - side]).unwrap();
        let wire = wires[attached[random.below(2)]].clone();
        match random.below(18) {
            0 | 1 if rank.has_room() => rank.send(random.len(longest).max(random.len(longest))),
            2 if rank.has_room() => {
                let again = rank.claimed.filter(|_| random.below(2) == 0);
                rank.claim(again.map_or(random.len(longest), |(len, _)| len));
            }
            3 => rank.commit(),
            4 | 5 => _ = rank.take(&other.sent),
            6 | 7 => wire.deliver(side, random.len(capacity)),
            8 => wire.acknowledge(side, random.len(capacity)),
            9 => wire.carry(side, usize::MAX),
            10 => rank.stream.push(&mut rank.pool),
            11 => rank.stream.trim(&mut rank.pool),
            12 | 13 => {
                let was_up = rank.stream.is_up();
                let had_backlog = rank.kept() > 0;
                rank.stream.resume(&mut rank.pool);
                seen.resent += usize::from(!was_up && had_backlog && rank.stream.is_up());
            }
            14 if attached[side] + 1 < wires.len() => {
                attached[side] = wires.len() - 1;
                seen.cut_in_position +=
                    usize::from(matches!(rank.stream.state, State::Told(_, 1..)));
                seen.claim_cut += usize::from(rank.claimed.is_some());
                seen.loan_cut += usize::from(rank.stream.has_loans());
                let is_instant = random.below(2) == 0;
                let end = End { is_instant, ..wires[attached[side]].end(side) };
                rank.stream.attach(end, &mut rank.pool);
                seen.saved += usize::from(rank.stream.has_saved());
            }
            15 if random.below(calm) == 0 => match random.below(4) {
                0 => wire.kernel(side, |kernel| kernel.is_reset = true),
                1 => {
                    rank.stream.drop_claim(&mut rank.pool);
                    rank.claimed = None;
                }
                _ => wires.push(Wire::new(capacity)),
            },
            16 => _ = rank.end_loan(random.below(2) == 0),
            17 => {
                if let Some(&ticket) = rank.lent.keys().nth(random.below(4)) {
                    rank.stream.end_loan_of(Ticket(ticket));
                    rank.free(Ticket(ticket));
                }
            }
            _ => {}
        }
        if let Some(fault) = rank.stream.take_fault() {
            assert_eq!((fault, rank.stream.connection().is_some()), (Fault::Hangup(RESET), false));
        }
        assert!(rank.kept() <= capacity + wire_len(longest) + TRIM_LEN as usize);
    }

    for rank in &mut ranks {
        rank.commit();
        rank.stream.take_fault();
    }
    let [zero, one] = &mut ranks;
    zero.stream.trim(&mut zero.pool);
    if zero.stream.is_acknowledged() {
        // Rank 0 may leave now, and rank 1 needs no other connection for its frames.
        seen.left_drained += 1;
        one.stream.close(&mut one.pool);
        while one.take(&zero.sent) {}
        assert!(one.stream.is_acknowledged() && !one.stream.is_blocked());
        return assert_eq!((one.received, one.borrowed()), (zero.sent.len(), 0));
    }
    let wire = connect(&mut ranks, 4 << 20);
    for side in [0, 1] {
        let [rank, other] = ranks.get_disjoint_mut([side, 1 - side]).unwrap();
        assert!(rank.has_room());
        wire.carry(side, usize::MAX);
        while other.take(&rank.sent) {}
        assert_eq!(other.received, rank.sent.len());
    }
    for rank in &mut ranks {
        rank.stream.give_back(&mut rank.pool);
        assert_eq!((rank.borrowed(), rank.stream.reserved_bytes()), (0, 8 << 10));
    }
}

#[test]
fn each_frame_arrives_once_however_the_connections_are_cut() {
    let mut seen = Seen::default();
    for seed in 0..if std::env::var_os("FULL_TESTS").is_some() { 20_000 } else { 400 } {
        let run = std::panic::AssertUnwindSafe(|| run(seed, &mut seen));
        assert!(std::panic::catch_unwind(run).is_ok(), "seed {seed}");
    }
    let Seen { resent, saved, cut_in_position, claim_cut, loan_cut, left_drained } = seen;
    assert!(
        [resent, saved, cut_in_position, claim_cut, loan_cut, left_drained]
            .iter()
            .all(|&it| it > 5)
    );
}

#[test]
fn a_position_that_cannot_be_honoured_is_fatal() {
    // The peer's kernel has acknowledged one frame of two.
    let frame = wire_len(0) as u64;
    for (position, is_fatal) in [(frame - 1, true), (frame, false), (2 * frame + 1, true)] {
        let ([mut zero, _], wire) = pair(1000);
        zero.send(0);
        wire.carry(0, usize::MAX);
        zero.send(0);
        let wire = Wire::new(1000);
        wire.kernel(0, |kernel| kernel.arrived.extend(position.to_le_bytes()));
        zero.stream.attach(wire.end(0), &mut zero.pool);
        zero.stream.resume(&mut zero.pool);
        assert_eq!(matches!(zero.stream.take_fault(), Some(Fault::Fatal(_))), is_fatal);
        assert_eq!(zero.stream.is_up(), !is_fatal);
    }
}

#[test]
fn a_receiver_that_never_reads_saves_a_bounded_amount() {
    let ([mut zero, mut one], wire) = pair(MAX_PAYLOAD);
    assert_eq!(one.stream.save(), Ok(false));
    for count in 1..=MAX_SAVED_LEN / MAX_PAYLOAD + 1 {
        assert!(!one.stream.has_fault());
        zero.send(MAX_PAYLOAD - HEADER_LEN);
        wire.carry(0, usize::MAX);
        assert_eq!(one.stream.save(), Ok(count * MAX_PAYLOAD <= 4 << 20));
    }
    assert!(matches!(one.stream.take_fault(), Some(Fault::Fatal(_))));
    assert!(one.stream.reserved_bytes() > MAX_SAVED_LEN && one.stream.saved.len() == MAX_SAVED_LEN);
}

#[test]
fn a_rejected_stream_has_nothing_to_read() {
    let ([mut zero, mut one], wire) = pair(1000);
    for saves in [true, false] {
        zero.send(8);
        wire.carry(0, usize::MAX);
        assert!(!saves || one.stream.save() == Ok(true));
    }
    one.stream.reject("nonsense".into(), &mut one.pool);
    assert_eq!(one.stream.take_fault(), Some(Fault::Fatal("nonsense".into())));
    assert!(!one.take(&zero.sent) && wire.kernel(1, |kernel| kernel.is_reset));
}

#[test]
fn short_frames_take_one_write_each_few_queries_and_no_pool_buffer() {
    let ([mut zero, _], wire) = pair(1 << 20);
    for _ in 0..1000 {
        // The last frame is never acknowledged, as when both ranks send at once.
        wire.carry(0, usize::MAX);
        zero.send(8);
        zero.send(8);
        zero.stream.give_back(&mut zero.pool);
    }
    let (writes, queries) = wire.kernel(0, |kernel| (kernel.writes, kernel.queries));
    assert_eq!((writes, queries, zero.pool.made()), (2001, 2000 / (backlog::OWN_LEN / 72), 0));
}

#[test]
fn only_what_is_unacknowledged_is_kept() {
    let ([mut zero, _], wire) = pair(8 << 20);
    zero.stream.connection_mut().unwrap().is_instant = true;
    zero.send(MAX_PAYLOAD);
    assert_eq!((zero.kept(), zero.pool.made()), (MAX_WIRE_LEN % 100, 0));

    zero.stream.connection_mut().unwrap().is_instant = false;
    (0..10).for_each(|_| zero.send(MAX_PAYLOAD));
    assert_eq!(zero.borrowed(), 5);
    wire.carry(0, 100 + 4 * MAX_WIRE_LEN);
    zero.stream.give_back(&mut zero.pool);
    assert_eq!(zero.borrowed(), 3);
    assert_eq!((0..11).take_while(|_| zero.end_loan(false)).count(), 5);
    assert_eq!((0..11).take_while(|_| zero.end_loan(true)).count(), 6);
}

#[test]
fn only_a_full_frame_is_lent_and_one_that_is_acknowledged_at_once_leaves_nothing() {
    let ([mut zero, _], wire) = pair(1 << 20);
    zero.stream.connection_mut().unwrap().is_instant = true;
    zero.send(160_000 - HEADER_LEN);
    assert!(!zero.stream.backlog.has_room(0));
    for (len, is_lent) in [(MAX_PAYLOAD - 1, false), (MAX_PAYLOAD, true)] {
        zero.send(len);
        assert!(zero.kept() > 0 && zero.stream.has_loans() == is_lent);
    }
    wire.carry(0, usize::MAX);
    zero.stream.trim(&mut zero.pool);
    assert!(zero.kept() == 0 && zero.end_loan(false));
}

#[test]
fn a_failed_write_lets_go_of_the_connection_and_keeps_its_frame() {
    for len in [8, MAX_PAYLOAD] {
        let ([mut zero, _], wire) = pair(1 << 20);
        wire.kernel(0, |kernel| kernel.is_reset = true);
        zero.send(len);
        assert_eq!(zero.stream.take_fault(), Some(Fault::Hangup(RESET)));
        assert!(zero.stream.connection().is_none() && !zero.stream.has_saved());
        assert_eq!(zero.kept(), wire_len(len));
    }
}
