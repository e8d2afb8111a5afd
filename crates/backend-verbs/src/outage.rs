//! What a link reports of an outage: its start once, and its end once.

use allfold_transport_core::{Event, Peer};

/// How a link's rails stand.
#[derive(Clone, Copy)]
pub(crate) enum Health<'a> {
    /// Nothing has needed the link yet.
    Unused,
    /// No rail is up, and some rail is being tried for the first time.
    Connecting,
    /// No rail is up, and this is why the latest failed.
    Down(&'a str),
    /// A rail is up, but what was on another cannot go on before the peer's receipt has come.
    AwaitingReceipt,
    Up,
}

#[derive(Default)]
pub(crate) struct Outage {
    /// The cause and `is_refused` of the out-of-band connection's outage, while it has one.
    pub out_of_band: Option<(String, bool)>,
    /// The `is_refused` that was reported, while the link counts as interrupted.
    reported: Option<bool>,
}

impl Outage {
    /// The event that is due, if any.
    pub fn update(&mut self, peer: Peer, health: Health<'_>) -> Option<Event> {
        let (cause, is_refused) = match (health, &self.out_of_band) {
            (Health::Up, _) | (Health::Unused | Health::AwaitingReceipt, None) => {
                return self.reported.take().map(|_| Event::Resumed(peer));
            }
            (Health::Connecting, None) => return None,
            (Health::Down(cause), None) => (cause, false),
            (Health::Down(cause), &Some((_, false))) => (cause, false),
            (_, Some((cause, is_refused))) => (cause.as_str(), *is_refused),
        };
        if self.reported >= Some(is_refused) {
            return None;
        }
        self.reported = Some(is_refused);
        Some(Event::Interrupted { peer, cause: cause.to_owned(), is_refused })
    }
}
