//! The product's guard refuses nothing. A refusal keeps a write from Azure, so no other check would see the fault.

use std::fmt::{self, Write};

use parking_lot::Mutex;
use tracing::{Event, Subscriber, field::Field};
use tracing_subscriber::{Layer, layer::Context};

use crate::{determinism::elapsed, world::World};

static FIRST_REFUSAL: Mutex<Option<String>> = Mutex::new(None);

/// Looks for the guard's line among the errors that the controllers log.
pub(crate) struct RefusalListener;

impl<S: Subscriber> Layer<S> for RefusalListener {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut line = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = write!(line, " {field}={value:?}");
        });
        if line.to_lowercase().contains("guard refused") {
            FIRST_REFUSAL.lock().get_or_insert_with(|| format!("at {:.3} s,{line}", elapsed()));
        }
    }
}

impl World {
    pub(crate) fn check_guard(&mut self) {
        let refusal = FIRST_REFUSAL.lock().take();
        self.check("the guard refuses nothing", refusal.map_or(Ok(()), Err));
    }
}
