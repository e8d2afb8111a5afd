//! Links whose connections are reset or go silent, and what their ends prove.

mod common;

use std::time::{Duration, Instant};

use allfold_backend_tcp::handshake::Purpose::{Data, Lifeline};
use allfold_backend_tcp::{MAX_PAYLOAD, TcpTransport};
use allfold_transport_core::{Claim, Event, Header, Peer, Post, Transport};
use common::proxy::Proxy;
use common::*;

/// Rank 0 dials rank 1 through a proxy. Rank 1 only answers.
struct Pair {
    ranks: [Option<TcpTransport>; 2],
    proxy: Proxy,
    news: [Vec<&'static str>; 2],
    causes: Vec<String>,
    sent: [usize; 2],
    received: [usize; 2],
}

fn payload(number: usize) -> Vec<u8> {
    let len = [8, 3000, MAX_PAYLOAD, 0, 140_001][number % 5];
    (0..len).map(|at| (at % 251 + number) as u8).collect()
}

impl Pair {
    fn cold() -> Self {
        let (one, address) = rank(1, KEY, &[]);
        let proxy = Proxy::new(address);
        let ranks = [rank(0, KEY, &[proxy.address()]).0, one].map(Some);
        let (news, causes, sent, received) = Default::default();
        Self { ranks, proxy, news, causes, sent, received }
    }

    fn warm() -> Self {
        let mut pair = Self::cold();
        pair.exchange(1);
        pair
    }

    /// A warm pair that can tell that it has a proxy between.
    fn proxied() -> Self {
        let mut pair = Self::cold();
        pair.proxy.changes_ports = true;
        pair.exchange(1);
        pair
    }

    fn rank(&mut self, me: usize) -> &mut TcpTransport {
        self.ranks[me].as_mut().unwrap()
    }

    fn until(&mut self, mut holds: impl FnMut(&mut Self) -> bool) {
        until(|| {
            self.proxy.pump();
            for (rank, heard) in self.ranks.iter_mut().zip(&mut self.news) {
                heard.extend(rank.iter_mut().flat_map(news).map(|event| match event {
                    Event::Interrupted { is_refused: true, .. } => "refused",
                    Event::Interrupted { .. } => "interrupted",
                    Event::Lost { hung_up, cause, .. } => {
                        self.causes.push(cause);
                        if hung_up { "left" } else { "lost" }
                    }
                    Event::Resumed(_) => "resumed",
                    event => panic!("{event:?}"),
                }));
            }
            holds(self).then_some(())
        });
    }

    /// Waits for the next of a rank's news.
    #[track_caller]
    fn expect(&mut self, me: usize, expected: &[&str]) {
        self.until(|pair| pair.news[me].len() >= expected.len());
        assert_eq!(std::mem::take(&mut self.news[me]), expected, "{:?}", self.causes);
    }

    fn send(&mut self, me: usize) -> bool {
        let payload = payload(self.sent[me]);
        let is_sent = send(self.rank(me), 1 - me as u32, &payload);
        self.sent[me] += usize::from(is_sent);
        is_sent
    }

    /// Takes what has come, and returns whether that is all that was sent.
    fn receive(&mut self, me: usize) -> bool {
        while let Some(frame) = take(self.rank(me), 1 - me as u32) {
            assert!(frame == payload(self.received[me]), "frame {}", self.received[me]);
            self.received[me] += 1;
        }
        self.received[me] == self.sent[1 - me]
    }

    /// Passes `count` more frames each way, and leaves nothing on its way.
    fn exchange(&mut self, count: usize) {
        for me in [0, 1] {
            for _ in 0..count {
                self.until(|pair| pair.send(me));
                self.until(|pair| pair.receive(1 - me));
            }
        }
        self.until(|pair| pair.receive(0) & pair.receive(1));
        self.until(|pair| pair.rank(0).is_drained() & pair.rank(1).is_drained());
    }

    /// Ends a rank, and waits for what the other hears.
    #[track_caller]
    fn end(&mut self, me: usize, expected: &str) {
        (self.ranks[me], self.proxy.is_refusing) = (None, true);
        self.until(|pair| matches!(pair.news[1 - me].last(), Some(&"left" | &"lost")));
        assert_eq!(self.news[1 - me].last(), Some(&expected));
    }
}

#[test]
fn frames_that_a_reset_has_lost_are_sent_again() {
    let mut pair = Pair::warm();
    for round in 0..6 {
        pair.proxy.silence(Data);
        for me in [0, 1] {
            assert_eq!((0..=round).take_while(|_| pair.send(me)).count().min(1), 1);
            assert!(!pair.rank(me).is_drained());
        }
        pair.proxy.reset(Data);
        if round % 2 == 0 {
            pair.proxy.reset(Lifeline);
        }
        pair.exchange(2);
        (0..2).for_each(|me| pair.expect(me, &["interrupted", "resumed"]));
    }
    pair.end(1, "left");
}

#[test]
fn unread_frames_a_lent_frame_and_a_claim_outlast_a_reset() {
    let mut pair = Pair::warm();
    pair.until(|pair| pair.send(0));
    pair.until(|pair| pair.rank(1).peek(Peer(0), 0).is_some());
    let lent = pair.rank(1).peek(Peer(0), 0).unwrap().payload;
    let claimed = payload(pair.sent[1]);
    let slot = pair.rank(1).claim(Peer(0), claimed.len(), Claim::Reply).unwrap();
    // SAFETY: the claim lends this many bytes until the commit.
    unsafe { slot.as_ptr().copy_from(claimed.as_ptr(), claimed.len()) };
    pair.proxy.reset(Data);
    // Unlike a poll, this finds the reset and leaves the claim.
    (0..10).for_each(|_| _ = pair.rank(1).is_drained());
    pair.rank(1).commit(Peer(0), &Header::default());
    pair.sent[1] += 1;
    pair.expect(1, &["interrupted", "resumed"]);
    assert_eq!(pair.rank(1).peek(Peer(0), 0).unwrap().payload, lent);
    pair.exchange(3);
}

#[test]
fn a_reset_at_each_step_of_a_resumption_is_outlasted() {
    let mut pair = Pair::warm();
    for steps in 0..12 {
        pair.proxy.reset(Data);
        let mut left = 0..steps;
        pair.until(|_| left.next().is_none());
    }
    pair.exchange(2);
    assert!(pair.news.iter().all(|news| news.chunks(2).all(|it| it == ["interrupted", "resumed"])));
}

#[test]
fn a_silent_connection_is_replaced_once_the_host_answers() {
    let mut pair = Pair::warm();
    pair.proxy.silence(Data);
    pair.proxy.ignore_dials(true);
    assert!(pair.send(0));
    pair.expect(0, &["interrupted"]);
    assert!(!pair.rank(0).is_drained());
    pair.proxy.ignore_dials(false);
    pair.expect(0, &["resumed"]);
    pair.exchange(2);
}

#[test]
fn a_first_connection_is_tried_until_it_is_made() {
    let mut pair = Pair::cold();
    pair.proxy.is_refusing = true;
    assert!(!pair.send(0));
    pair.expect(0, &["refused"]);
    pair.proxy.is_refusing = false;
    pair.exchange(1);
    pair.expect(0, &["resumed"]);
}

#[test]
fn a_refusal_is_reported_only_without_a_lifeline_and_proves_nothing() {
    let mut pair = Pair::warm();
    pair.proxy.is_refusing = true;
    pair.proxy.reset(Data);
    pair.expect(0, &["interrupted"]);
    pair.proxy.reset(Lifeline);
    pair.expect(0, &["refused"]);
    pair.proxy.is_refusing = false;
    pair.exchange(1);
    pair.expect(0, &["resumed"]);
}

#[test]
fn an_end_is_proved_while_the_data_connection_is_reset_or_silent() {
    for cut in [Proxy::reset, Proxy::silence] {
        let mut pair = Pair::warm();
        pair.proxy.is_refusing = true;
        cut(&mut pair.proxy, Data);
        pair.end(1, "left");
    }
}

#[test]
fn an_end_waits_a_moment_for_last_bytes_that_may_have_been_lost() {
    let mut pair = Pair::warm();
    pair.proxy.silence(Data);
    let ended_at = Instant::now();
    pair.end(1, "left");
    assert!(ended_at.elapsed() >= Duration::from_millis(300));
    assert_eq!(pair.news[0], ["left"]);
}

#[test]
fn an_end_is_proved_behind_a_full_link_whose_flushed_frames_all_arrive() {
    let (mut ranks, _) = job(LOOPBACK, 2);
    let (mut one, mut zero) = (ranks.pop().unwrap(), ranks.pop().unwrap());
    deliver(&mut zero, &mut one);
    let sent = (0..).take_while(|&number| send(&mut zero, 1, &payload(number))).count();
    drop(zero);
    assert!(matches!(until(|| news(&mut one).pop()), Event::Lost { hung_up: true, .. }));
    // The last one was not flushed.
    (0..sent - 1).for_each(|number| assert!(take(&mut one, 0) == Some(payload(number))));
}

#[test]
fn a_shunned_rank_gets_no_proof_on_any_lifeline() {
    for me in [0, 1] {
        let peer = Peer(1 - me as u32);
        // Before there is a link, at each step of its making, and afterwards.
        for steps in 0..10 {
            let (mut pair, mut left) = (Pair::cold(), 0..steps);
            pair.until(|pair| left.next().is_none() || pair.send(0));
            pair.rank(me).shun(peer);
            pair.exchange(1);
            pair.end(me, "lost");
        }
        // The byte that says so is lost with its lifeline.
        let mut pair = Pair::warm();
        pair.proxy.silence(Lifeline);
        pair.rank(me).shun(peer);
        [Lifeline, Data].into_iter().for_each(|purpose| pair.proxy.reset(purpose));
        pair.expect(0, &["interrupted", "resumed"]);
        pair.exchange(1);
        pair.end(me, "lost");

        let mut pair = Pair::warm();
        pair.rank(me).shun(peer);
        pair.exchange(1);
        pair.end(1 - me, "left");
    }
}

#[test]
fn an_abort_is_heard_and_is_no_proof_even_if_the_rank_then_ends() {
    for me in [0, 1] {
        let mut pair = Pair::warm();
        pair.rank(me).abort(Peer(1 - me as u32), "on purpose");
        pair.end(me, "lost");
    }
    let mut pair = Pair::warm();
    [Lifeline, Data].into_iter().for_each(|purpose| pair.proxy.reset(purpose));
    pair.rank(1).abort(Peer(0), "on purpose");
    pair.until(|pair| pair.news[0].last() == Some(&"lost"));
    assert_eq!(pair.causes, ["on purpose", "it has ended its link to this rank"]);
}

#[test]
fn a_lifeline_is_made_again_without_an_outage() {
    let mut pair = Pair::warm();
    pair.proxy.reset(Lifeline);
    pair.until(|pair| pair.proxy.has(Lifeline));
    pair.exchange(2);
    pair.end(1, "left");
    assert!(pair.news[1].is_empty());
}

#[test]
fn a_link_outlasts_a_proxy_that_closes_its_idle_connections() {
    let mut pair = Pair::proxied();
    for _ in 0..3 {
        pair.proxy.close(Lifeline);
        pair.until(|pair| pair.proxy.has(Lifeline) || !pair.causes.is_empty());
        assert!(pair.news.iter().all(Vec::is_empty), "{:?}", pair.news);
        pair.exchange(2);
    }
    [Lifeline, Data].into_iter().for_each(|purpose| pair.proxy.close(purpose));
    pair.exchange(2);
    (0..2).for_each(|me| pair.expect(me, &["interrupted", "resumed"]));
}

#[test]
fn a_proxy_that_ends_proves_nothing_of_the_ranks() {
    let mut pair = Pair::proxied();
    pair.proxy.is_refusing = true;
    [Lifeline, Data].into_iter().for_each(|purpose| pair.proxy.close(purpose));
    pair.until(|pair| !pair.causes.is_empty() && !pair.news[1].is_empty());
    assert_eq!((pair.news[0].last(), &pair.news[1][..]), (Some(&"lost"), &["interrupted"][..]));
    assert!(pair.causes[0].contains("a proxy"), "{:?}", pair.causes);
}

#[test]
fn a_rank_that_ends_behind_a_proxy_is_lost_without_proof_and_its_frames_arrive() {
    let mut pair = Pair::proxied();
    pair.until(|pair| pair.send(1));
    pair.until(|pair| pair.rank(1).is_drained());
    pair.end(1, "lost");
    assert!(pair.receive(0));
}

#[test]
fn bytes_that_a_proxy_has_acknowledged_and_dropped_end_the_link() {
    let mut pair = Pair::warm();
    assert!(pair.send(0));
    until(|| pair.rank(0).is_drained().then_some(()));
    pair.proxy.reset(Data);
    pair.until(|pair| pair.causes.len() == 2);
    assert!(pair.causes[0].contains("a proxy between ranks"), "{:?}", pair.causes);
    assert!(pair.news.iter().all(|news| news.last() == Some(&"lost")));
}

#[test]
fn with_a_limit_an_outage_ends_the_link() {
    let mut pair = Pair::warm();
    pair.ranks[1] = pair.ranks[1].take().map(|it| it.limiting_outages(Duration::from_secs(1)));
    pair.proxy.is_refusing = true;
    pair.proxy.reset(Data);
    pair.expect(1, &["interrupted", "lost"]);
    assert_eq!(pair.causes[0], "its connection was reset, and the link was not restored in 1s");
}

#[test]
fn a_link_keeps_at_most_twice_the_send_buffer_and_a_full_window_is_no_outage() {
    let sizes = std::fs::read_to_string("/proc/sys/net/ipv4/tcp_wmem").unwrap();
    let send_buffer: usize = sizes.split_whitespace().last().unwrap().parse().unwrap();
    let (mut ranks, _) = job(LOOPBACK, 2);
    let [zero, one] = &mut ranks[..] else { unreachable!() };
    deliver(zero, one);
    let (warm, mut sent) = (zero.reserved_bytes(), 0);
    // Rank 1 is as good as stopped.
    for _ in 0..30 {
        sent += (sent..).take_while(|&number| send(zero, 1, &payload(number))).count();
        std::thread::sleep(Duration::from_millis(100));
        assert_eq!(news(zero), []);
    }
    let kept = zero.reserved_bytes() - warm;
    assert!((MAX_PAYLOAD..2 * send_buffer + 8 * MAX_PAYLOAD).contains(&kept), "{kept}");
    for number in 0..sent {
        assert!(
            until(|| take(one, 0).or_else(|| poll(zero).map(|it| panic!("{it}"))))
                == payload(number)
        );
    }
}

#[test]
fn a_source_is_freed_without_an_acknowledgement_and_before_its_link_is_lost() {
    for is_aborted in [false, true] {
        let mut pair = Pair::warm();
        // The send buffer grows until it takes a long frame whole.
        pair.exchange(8);
        while payload(pair.sent[0]).len() < MAX_PAYLOAD {
            pair.exchange(1);
        }
        pair.proxy.silence(Data);
        let mut source = payload(pair.sent[0]);
        // SAFETY: the source is left alone until its ticket is freed.
        let post = unsafe { pair.rank(0).send(Peer(1), &Header::default(), source[..].into()) };
        let Post::Pending(ticket) = post else { panic!("{post:?}") };
        if is_aborted {
            pair.rank(0).abort(Peer(1), "on purpose");
        }
        assert_eq!(until(|| news(pair.rank(0)).into_iter().next()), Event::SourceFree(ticket));
        if !is_aborted {
            source.fill(0);
            pair.sent[0] += 1;
            pair.proxy.reset(Data);
            pair.exchange(1);
        }
    }
}
