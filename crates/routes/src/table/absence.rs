//! Makes sure that the route table does not exist before it is created.
//!
//! ARM can answer 404 for a resource that exists, and Network may ignore `If-None-Match`. A PUT after a false 404 would
//! replace the table, and with it the routes of everyone who shares it.

use std::time::Duration;

use azure_ccm_arm::{Call, Client, Error, Kind, Priority, ResourceId, SubResource};
use serde::{Deserialize, de::IgnoredAny};
use tokio::time::{Instant, sleep};

use super::{SyncError, Table};

/// The least time between the two 404s.
const SECOND_READ_DELAY: Duration = Duration::from_secs(5);
/// How long a table that an installer has just made may be missing from the list of its group.
const LIST_LAG: Duration = Duration::from_secs(30);
/// How long the 404s must last for a table that is known to have existed.
const MIN_ABSENCE_OF_KNOWN_TABLE: Duration = Duration::from_mins(2);

/// What the reads so far have said about the table's existence.
#[derive(Debug, Default)]
pub(super) struct Absence {
    has_existed: bool,
    first_404: Option<Instant>,
}

pub(super) enum Confirmation {
    Absent,
    /// The 404 was false, or the table has just been made.
    Exists,
}

#[derive(Deserialize)]
struct Subnet {
    properties: Option<SubnetProperties>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct SubnetProperties {
    route_table: Option<SubResource>,
}

impl Absence {
    pub(super) fn record_present(&mut self) {
        self.has_existed = true;
        self.first_404 = None;
    }

    pub(super) fn record_404(&mut self) {
        self.first_404.get_or_insert_with(Instant::now);
    }

    /// Follows up a 404. `has_had_routes` says that the table existed before this process started.
    pub(super) async fn confirm(
        &mut self,
        client: &Client,
        table: &Table,
        has_had_routes: bool,
    ) -> Result<Confirmation, SyncError> {
        let missing_for = self.first_404.map_or(Duration::ZERO, |time| time.elapsed());
        let call = Call::new(Priority::Normal);
        let until_listed = if client.is_dry_run() { Duration::ZERO } else { LIST_LAG.saturating_sub(missing_for) };
        sleep(SECOND_READ_DELAY.max(until_listed)).await;
        let is_referred_to = is_listed(client, &table.id, &call).await? || is_attached(client, table, &call).await?;
        // The GET comes last, so that the least time passes between it and the PUT.
        if client.find::<IgnoredAny>(&table.id, &call).await?.is_some() {
            return Ok(Confirmation::Exists);
        }
        if is_referred_to {
            self.record_present();
            return Err(SyncError::TableNotShown);
        }
        if (self.has_existed || has_had_routes) && missing_for < MIN_ABSENCE_OF_KNOWN_TABLE {
            return Err(SyncError::TableNotShown);
        }
        Ok(Confirmation::Absent)
    }
}

async fn is_listed(client: &Client, table: &ResourceId, call: &Call) -> Result<bool, Error> {
    let Some(group) = table.group() else { return Ok(false) };
    let ids = client.list(group.collection(Kind::RouteTable), call, |listed: SubResource| Some(listed.id)).await?;
    Ok(ids.contains(table))
}

/// Network answers for the subnet, so this does not depend on ARM's index, from which both false 404s and short lists come.
async fn is_attached(client: &Client, table: &Table, call: &Call) -> Result<bool, Error> {
    let Some(subnet) = &table.subnet else { return Ok(false) };
    match client.get::<Subnet>(subnet, call).await {
        Ok(subnet) => {
            let attached = subnet.properties.and_then(|properties| properties.route_table);
            Ok(attached.is_some_and(|attached| attached.id == table.id))
        }
        // A cluster without internal Services needs neither a correct subnet in its config nor the right to read one.
        Err(Error::NotFound { .. } | Error::Forbidden(_)) => Ok(false),
        Err(error) => Err(error),
    }
}
