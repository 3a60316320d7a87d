//! The metadata service replaced by a function, for this project's simulation. No release has it.

use std::{fmt, sync::Arc};

use reqwest::{Request, Response};

/// What answers in place of the metadata service.
#[derive(Clone)]
pub struct StandIn(Arc<dyn Fn(Request) -> Response + Send + Sync>);

impl StandIn {
    /// Answers each request with `answer`.
    pub fn new(answer: impl Fn(Request) -> Response + Send + Sync + 'static) -> Self {
        Self(Arc::new(answer))
    }

    pub(crate) fn answer(&self, request: Request) -> Response {
        self.0(request)
    }
}

impl fmt::Debug for StandIn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StandIn").finish_non_exhaustive()
    }
}
