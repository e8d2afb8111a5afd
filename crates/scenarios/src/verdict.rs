//! What the oracle finds: a violation, and what it has let pass although it is not plainly right.

use std::collections::BTreeSet;

#[derive(Debug, Default)]
pub struct Verdict {
    pub violation: Option<String>,
    pub exemptions: BTreeSet<Exemption>,
}

macro_rules! exemptions {
    ($($(#[$why:meta])* $exemption:ident => $name:literal,)*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Exemption {
            $($(#[$why])* $exemption,)*
        }

        impl Exemption {
            pub const ALL: &[Self] = &[$(Self::$exemption,)*];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$exemption => $name,)*
                }
            }
        }
    };
}

exemptions! {
    /// Proving that a link is cut takes both of its ranks, and a third that can reach them.
    OneEnd => "one end of a cut link is blamed",
    /// A rank that is cut off from the switch has no rank to blame.
    Switch => "the switch is blamed",
    /// It may never hear why the others gave up.
    WokeLate => "a rank that was stopped blames one that had left",
    /// A trace does not follow a late async message, since its rank may not be waiting for it.
    AsyncMessage => "a rank that waits for an async message is blamed",
    /// Such a receive cannot know whom it waits for.
    FromAny => "a receive from any rank blames nobody, or is blamed",
    /// A GPU call, or another thread, may take an error that the scenario looks at only later.
    WentOn => "a rank that made a collective after its error is blamed",
    /// Its goodbye was still waiting for room when it left.
    Unheard => "a rank that could not say why it left is blamed",
    /// It cannot know that it was the one who was cut off.
    SpreadLate => "a rank that was cut off spreads its blame once it is back",
    /// The other fault may fail the group first, or keep the ranks from comparing their calls.
    HiddenMismatch => "another fault hides a disagreement, or its majority",
    /// At a timeout, a rank that is silent may not be the one that began the wait.
    Passing => "a passing fault is blamed for the timeout of another",
    /// A trace stops at a rank whose own wait is short, and cannot see the wait before that one.
    HeldUp => "a rank that one fault after another has held up is blamed",
    /// Blame that one of the above has let pass shortens the wait for that rank.
    LeftOutForBlame => "a healthy rank that was blamed is left out",
    /// After a timeout, `shrink` gives a silent rank only a few seconds.
    LeftOutInPassing => "a passing fault during a recovery costs its rank",
}
