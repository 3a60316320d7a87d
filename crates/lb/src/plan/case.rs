//! One Service on its way through the phases of a plan.

use std::{net::IpAddr, sync::Arc};

use azure_ccm_arm::{Name, ResourceId, network::Frontend};

use crate::{
    Notice, Stage, Uid,
    intent::{Half, Intent, Origin, Subject},
    observed::Source,
    problem::Problem,
};

pub(super) struct Case<'a> {
    pub(super) subject: &'a Arc<Subject>,
    pub(super) halted: Option<Halt>,
    /// One for each address family.
    pub(super) fronts: Vec<Front<'a>>,
    /// The board that it is to be on.
    pub(super) home: Option<usize>,
    /// Its rules are as they should be; for a Service that is leaving, gone.
    pub(super) is_balanced: bool,
    /// Something is missing on the way from its addresses to the nodes.
    pub(super) unreachable: bool,
    /// Something else is still to be done.
    pub(super) unfinished: bool,
    pub(super) notices: Vec<Notice>,
}

/// Why planning goes no further for a Service.
#[derive(Debug)]
pub(super) enum Halt {
    /// Another step has to end first.
    Waiting,
    Unread(Source),
    /// Someone else's write of this has to end first.
    Underway(Source),
    Frozen(Problem),
    /// Frozen by what was read from there, which may be out of date.
    Doubted(Problem, Source),
}

/// One address of a Service.
pub(super) struct Front<'a> {
    pub(super) half: &'a Half,
    pub(super) public_ip: Option<ResourceId>,
    /// Its public IP has to go, so that another can be made.
    pub(super) is_replaced: bool,
    /// The frontend that has this address now, and its board.
    pub(super) existing: Option<(usize, &'a Frontend)>,
    /// The frontend that it is to use.
    pub(super) frontend: Frontend,
    /// The pools that it needs: the one that its rules name, then any that they are about to.
    pub(super) pools: Vec<Name>,
    pub(super) address: Option<IpAddr>,
}

/// What Services can share.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Anchor {
    Public(ResourceId),
    Private(IpAddr),
}

/// What a plan finds of one Service.
#[derive(Debug, Default)]
pub(crate) struct Outcome {
    /// Its addresses, if traffic to them reaches the nodes.
    pub(crate) reachable_at: Option<Vec<IpAddr>>,
    pub(crate) is_done: bool,
    pub(crate) problem: Option<Problem>,
    /// What to read again, in case it has changed.
    pub(crate) doubt: Option<Source>,
    pub(crate) notices: Vec<Notice>,
}

impl From<Problem> for Halt {
    fn from(problem: Problem) -> Self {
        Self::Frozen(problem)
    }
}

/// Whether a write of a resource in this provisioning state is still running.
pub(super) fn is_underway(state: &azure_ccm_arm::Extensible<azure_ccm_arm::ProvisioningState>) -> bool {
    state.is_in_progress()
}

impl<'a> Case<'a> {
    pub(super) fn new(subject: &'a Arc<Subject>) -> Self {
        let halted = match (subject.service.stage, &subject.intent) {
            (Stage::Unguarded, _) => Some(Halt::Waiting),
            (Stage::Wanted, Err(problem)) => Some(Halt::Frozen(problem.clone())),
            _ => None,
        };
        let notices = if subject.is_leaving() { Vec::new() } else { subject.notices.clone() };
        Self {
            subject,
            halted,
            fronts: Vec::new(),
            home: None,
            is_balanced: false,
            unreachable: false,
            unfinished: false,
            notices,
        }
    }

    pub(super) fn uid(&self) -> &'a Uid {
        &self.subject.service.uid
    }

    /// Its intent, if it is to be served and has not been halted.
    pub(super) fn intent(&self) -> Option<&'a Intent> {
        self.subject.intent.as_ref().ok().filter(|_| self.halted.is_none() && !self.subject.is_leaving())
    }

    pub(super) fn is_published(&self) -> bool {
        !self.subject.service.published.is_empty()
    }

    pub(super) fn has_new_address(&self) -> bool {
        self.fronts
            .iter()
            .filter_map(|front| front.address)
            .any(|address| !self.subject.service.published.contains(&address))
    }

    /// The first halt stands.
    pub(super) fn halt(&mut self, halt: Halt) {
        self.halted.get_or_insert(halt);
    }

    /// Runs one phase, unless it has been halted.
    pub(super) fn advance(&mut self, phase: impl FnOnce(&mut Self) -> Result<(), Halt>) {
        if self.halted.is_none() {
            self.halted = phase(self).err();
        }
    }

    pub(super) fn outcome(self) -> Outcome {
        let is_reachable = self.intent().is_some() && self.is_balanced && !self.unreachable;
        let addresses = self.fronts.iter().map(|front| front.address);
        let reachable_at: Option<Vec<_>> =
            addresses.chain(self.subject.claims.additional.iter().copied().map(Some)).collect();
        let reachable_at = reachable_at.filter(|_| is_reachable);
        let is_there =
            if self.subject.is_leaving() { self.is_balanced && !self.unreachable } else { reachable_at.is_some() };
        let is_done = is_there && self.halted.is_none() && !self.unfinished;
        let (problem, doubt) = match self.halted {
            Some(Halt::Frozen(problem)) => (Some(problem), None),
            Some(Halt::Doubted(problem, source)) => (Some(problem), Some(source)),
            Some(Halt::Underway(source)) => (None, Some(source)),
            Some(Halt::Waiting | Halt::Unread(_)) | None => (None, None),
        };
        Outcome { reachable_at, is_done, problem, doubt, notices: self.notices }
    }
}

impl<'a> Front<'a> {
    pub(super) fn new(half: &'a Half) -> Self {
        Self {
            half,
            public_ip: None,
            is_replaced: false,
            existing: None,
            frontend: Frontend::default(),
            pools: Vec::new(),
            address: None,
        }
    }

    pub(super) fn anchor(&self) -> Option<Anchor> {
        match &self.half.origin {
            Origin::Private { address, .. } => address.map(Anchor::Private),
            _ => self.public_ip.clone().map(Anchor::Public),
        }
    }
}
