//! The controllers that work Node by Node.

mod chore;
mod departures;
mod initialiser;
mod ipam;
mod lifecycle;
mod rules;
#[cfg(test)]
mod tests;
mod verdict;

pub(crate) use self::{
    chore::drive,
    departures::Departures,
    initialiser::{Initialised, Initialiser},
    ipam::{Ipam, Ranges},
    lifecycle::Lifecycle,
    verdict::{Verdict, verdicts},
};
