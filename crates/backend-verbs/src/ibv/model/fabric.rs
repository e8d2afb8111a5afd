//! The model's NICs and the network between them, and the faults that they can have.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::os::fd::OwnedFd;

use crate::ibv::{Completion, Fault, KeyedAddress, Operation, Request, Rights, Status};

const NO_ANSWER: Status = Status::Path("the partner does not answer");

thread_local! {
    static FABRIC: RefCell<Fabric> = RefCell::default();
}

/// All the NICs of a thread. One counter numbers their devices, keys and queues.
#[derive(Default)]
pub(crate) struct Fabric {
    counter: u32,
    pub(super) nics: BTreeMap<u32, Nic>,
    pub(super) regions: BTreeMap<u32, Region>,
    /// Each has its completions with their pairs, and the capacity that it was made with.
    pub(super) queues: BTreeMap<u32, (Vec<(u32, Completion)>, usize)>,
    pub(super) pairs: BTreeMap<u32, Pair>,
    /// Whether an immediate has had to wait for a receive.
    pub has_lacked_receive: bool,
}

pub(crate) struct Nic {
    pub is_down: bool,
    /// Its cable is out beyond a switch, which no port sees.
    pub is_cut: bool,
    /// How many more queue pairs it refuses to make.
    pub refusals: usize,
    /// How many more it fails to connect.
    pub unreachable_gids: usize,
    pub gid_index: u8,
    pub(super) faults: VecDeque<Fault>,
    /// Readable while there are any.
    pub(super) fault_signal: OwnedFd,
}

pub(super) struct Region {
    pub device: u32,
    pub start: u64,
    pub len: u64,
    pub rights: Rights,
}

#[derive(Default)]
pub(super) struct Pair {
    pub device: u32,
    pub queue: u32,
    pub capacity: [usize; 3],
    pub partner: Option<u32>,
    pub is_stopped: bool,
    /// Each with its bytes, if it is inline.
    pub sends: VecDeque<(Request, Option<Vec<u8>>)>,
    pub receives: VecDeque<u64>,
}

impl Fabric {
    pub fn with<T>(work: impl FnOnce(&mut Self) -> T) -> T {
        FABRIC.with_borrow_mut(work)
    }

    pub(super) fn next_number(&mut self) -> u32 {
        self.counter += 1;
        self.counter
    }

    pub(super) fn pair(&mut self, number: u32) -> &mut Pair {
        self.pairs.get_mut(&number).expect("the pair is alive")
    }

    pub fn nic(&mut self, device: u32) -> &mut Nic {
        self.nics.get_mut(&device).expect("the device is open")
    }

    /// Gives the device an event.
    pub fn raise(&mut self, device: u32, fault: Fault) {
        self.nic(device).faults.push_back(fault);
        rustix::io::write(&self.nic(device).fault_signal, &1u64.to_ne_bytes()).unwrap();
    }

    /// A port that comes back has its GID at another index.
    pub fn set_port(&mut self, device: u32, is_up: bool) {
        let nic = self.nic(device);
        if std::mem::replace(&mut nic.is_down, !is_up) == is_up {
            nic.gid_index = nic.gid_index.wrapping_add(is_up.into());
            self.raise(device, if is_up { Fault::PortChanged(1) } else { Fault::PortDown(1) });
        }
    }

    /// How many queue pairs and completion queues there are.
    pub fn objects(&self) -> [usize; 2] {
        [self.pairs.len(), self.queues.len()]
    }

    /// The queue pairs that have requests to carry out.
    pub fn busy_pairs(&self) -> Vec<u32> {
        self.pairs.iter().filter(|(_, pair)| !pair.sends.is_empty()).map(|it| *it.0).collect()
    }

    pub fn is_registered(&self, address: u64, len: usize) -> bool {
        self.regions.values().any(|region| region.holds(address, len))
    }

    pub(super) fn rights(&self, device: u32, slot: KeyedAddress, len: u32) -> Option<Rights> {
        let region = self.regions.get(&slot.key)?;
        (region.device == device && region.holds(slot.address, len as usize))
            .then_some(region.rights)
    }

    fn complete(&mut self, pair: u32, id: u64, outcome: Result<u32, Status>) {
        let queue = self.pair(pair).queue;
        let (completions, capacity) = self.queues.get_mut(&queue).expect("it outlives its pairs");
        completions.push((pair, Completion { id, outcome }));
        assert!(completions.len() <= *capacity, "a completion queue has overflowed");
    }

    pub fn stop(&mut self, number: u32) {
        self.pair(number).is_stopped = true;
        while let Some((request, _)) = self.pair(number).sends.pop_front() {
            self.complete(number, request.id, Err(Status::Flushed));
        }
        while let Some(id) = self.pair(number).receives.pop_front() {
            self.complete(number, id, Err(Status::Flushed));
        }
    }

    /// The pair that gets the packets of this one.
    fn target(&self, number: u32) -> Option<u32> {
        let is_plugged = |pair: &Pair| {
            let nic = &self.nics[&pair.device];
            !nic.is_down && !nic.is_cut && !pair.is_stopped
        };
        let near = &self.pairs[&number];
        let far = self.pairs.get(&near.partner?)?;
        near.partner.filter(|_| far.partner == Some(number) && is_plugged(near) && is_plugged(far))
    }

    /// Fails a pair after up to `unanswered` more requests have arrived without its knowing. The
    /// next arrives in part.
    pub fn lose_answers(&mut self, number: u32, unanswered: usize) {
        let requests = self.pair(number).sends.clone();
        for (index, (mut request, inline)) in requests.into_iter().enumerate() {
            let Some(target) = self.target(number).filter(|&it| self.can_notify(it)) else { break };
            if index == unanswered {
                if request.len <= 8 {
                    break;
                }
                request.len /= 2;
                if let Operation::Notify(_) = request.operation {
                    request.operation = Operation::Write;
                }
            }
            if request.operation == Operation::Read {
                request.len = request.len.div_ceil(2);
            }
            if self.carry_out(number, target, &request, inline).is_err() || index == unanswered {
                break;
            }
        }
        match self.pair(number).sends.pop_front() {
            Some((request, _)) => self.complete(number, request.id, Err(NO_ANSWER)),
            None => {
                let device = self.pair(number).device;
                self.raise(device, Fault::QueuePair(number, Status::Path("it has failed")));
            }
        }
        self.stop(number);
    }

    pub fn can_notify(&mut self, number: u32) -> bool {
        let pair = self.pair(number);
        pair.partner.is_some() && !pair.is_stopped && !pair.receives.is_empty()
    }

    /// Hands `word` to a pair that [can](Self::can_notify) take it.
    pub fn notify(&mut self, number: u32, word: u32) {
        let id = self.pair(number).receives.pop_front().expect("it has a receive");
        self.complete(number, id, Ok(word));
    }

    /// Carries out the oldest request of a pair. Returns whether there was one that could end.
    pub fn advance(&mut self, number: u32) -> bool {
        let Some((request, inline)) = self.pair(number).sends.pop_front() else { return false };
        let outcome = match (self.target(number), request.operation) {
            (None, _) => Err(NO_ANSWER),
            (Some(target), Operation::Notify(_)) if !self.can_notify(target) => {
                self.has_lacked_receive = true;
                self.pair(number).sends.push_front((request, inline));
                return false;
            }
            (Some(target), _) => self.carry_out(number, target, &request, inline),
        };
        if request.is_signalled || outcome.is_err() {
            self.complete(number, request.id, outcome.map(|()| 0));
        }
        if outcome.is_err() {
            self.stop(number);
        }
        true
    }

    fn carry_out(
        &mut self,
        origin: u32,
        target: u32,
        &Request { operation, local, remote, len, .. }: &Request,
        inline: Option<Vec<u8>>,
    ) -> Result<(), Status> {
        use Rights::*;
        let [near, far] = [origin, target].map(|pair| self.pair(pair).device);
        let own = if inline.is_some() { Some(Source) } else { self.rights(near, local, len) };
        let own = own.ok_or(Status::Fatal("the local side is not registered"))?;
        let is_allowed = match (operation, self.rights(far, remote, len)) {
            (Operation::Read, Some(Source | AllButAtomics)) => true,
            (Operation::FetchAdd(_) | Operation::CompareSwap { .. }, rights) => {
                rights == Some(Everything) && remote.address.is_multiple_of(8)
            }
            (Operation::Read, rights) => rights == Some(Everything),
            (_, rights) => matches!(rights, Some(Ring | Everything | AllButAtomics)),
        };
        is_allowed.then_some(()).ok_or(Status::Fatal("the partner refused the access"))?;
        let (local, remote, len) =
            (local.address as *mut u8, remote.address as *mut u8, len as usize);
        let is_write = matches!(
            operation,
            Operation::Write | Operation::WriteNotInline | Operation::Notify(_)
        );
        assert!(is_write || !matches!(own, Source | Ring), "the local side cannot be filled");
        // SAFETY: both sides lie in registered memory, which stays mapped and is lent to the NIC.
        unsafe {
            let update = |change: &dyn Fn(u64) -> u64| {
                let old = remote.cast::<u64>().read();
                remote.cast::<u64>().write(change(old));
                local.cast::<u64>().write_unaligned(old);
            };
            match operation {
                Operation::Read => local.copy_from(remote, len),
                Operation::FetchAdd(amount) => update(&|old| old.wrapping_add(amount)),
                Operation::CompareSwap { expected, new } => {
                    update(&|old| if old == expected { new } else { old });
                }
                _ => remote.copy_from(inline.as_ref().map_or(local, |it| it.as_ptr()), len),
            }
        }
        if let Operation::Notify(word) = operation {
            self.notify(target, word);
        }
        Ok(())
    }
}

impl Region {
    fn holds(&self, address: u64, len: usize) -> bool {
        let room = address.checked_sub(self.start).and_then(|offset| self.len.checked_sub(offset));
        room.is_some_and(|room| len as u64 <= room)
    }
}
