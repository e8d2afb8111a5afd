//! Who has which of the rings that busy links borrow.

use allfold_transport_core::Peer;

/// A loan is recalled for another link once this many frames have come without one in it.
const IDLE_FRAMES: u64 = 256;
/// A link asks with each frame, and a recall takes a round trip.
const FRAMES_BETWEEN_RECALLS: u64 = 32;

#[derive(Debug, Clone, Copy)]
struct Borrower {
    peer: Peer,
    last_use: u64,
    is_recalled: bool,
}

pub(crate) struct Loans {
    borrowers: Vec<Option<Borrower>>,
    /// Counts the frames of all links.
    frames: u64,
    next_recall: u64,
    /// The borrowers that have yet to be told of a recall.
    pub recalls: Vec<Peer>,
}

impl Loans {
    pub fn new(count: usize) -> Self {
        Self {
            borrowers: vec![None; count],
            frames: 0,
            next_recall: 0,
            recalls: Vec::with_capacity(count),
        }
    }

    #[inline]
    pub fn count_frame(&mut self, loan: Option<usize>) {
        self.frames += 1;
        if let Some(borrower) = loan.and_then(|number| self.borrowers[number].as_mut()) {
            borrower.last_use = self.frames;
        }
    }

    /// Gives `peer` a loan, or else recalls an idle one for the next to ask.
    pub fn lend(&mut self, peer: Peer) -> Option<usize> {
        if let Some(number) = self.borrowers.iter().position(Option::is_none) {
            self.borrowers[number] =
                Some(Borrower { peer, last_use: self.frames, is_recalled: false });
            return Some(number);
        }
        let borrowers = self.borrowers.iter_mut().flatten().filter(|it| !it.is_recalled);
        let idlest = borrowers.min_by_key(|it| it.last_use)?;
        if self.frames - idlest.last_use >= IDLE_FRAMES && self.frames >= self.next_recall {
            self.next_recall = self.frames + FRAMES_BETWEEN_RECALLS;
            idlest.is_recalled = true;
            self.recalls.push(idlest.peer);
        }
        None
    }

    pub fn end(&mut self, number: usize) {
        self.borrowers[number] = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_idle_loan_is_recalled() {
        let mut loans = Loans::new(2);
        assert_eq!([0, 1, 2].map(|rank| loans.lend(Peer(rank))), [Some(0), Some(1), None]);
        assert_eq!(loans.recalls, []);
        (0..IDLE_FRAMES).for_each(|_| loans.count_frame(Some(0)));
        assert_eq!([loans.lend(Peer(2)), loans.lend(Peer(2))], [None; 2]);
        assert_eq!(loans.recalls, [Peer(1)]);
        loans.end(1);
        assert_eq!(loans.lend(Peer(2)), Some(1));
    }
}
