//! A table's settings, with what decides how they change.

use recore_common::{Error, Result, error, require};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Init, Optimizer, Settings};
use crate::util::{DType, is_default};

/// What a table was not given, and so takes from the framework that uses it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Inherits {
    pub optimizer: bool,
    pub lr: bool,
    pub init: bool,
}

/// All of a table that `configure` can change.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Schema {
    /// With the seed filled in, once it is a table's.
    pub settings: Settings,
    /// The base rate, which no schedule changes.
    pub lr: f64,
    /// What it was not given.
    #[serde(default, skip_serializing_if = "is_default")]
    pub inherits: Inherits,
    /// The keys below this may be their own slots. It changes no result, so it is no part of the table's identity.
    #[serde(default, skip_serializing_if = "is_default")]
    pub dense_keys: u64,
    /// Rises with each change, so that shards agree on which is the later.
    #[serde(default, skip_serializing_if = "is_default")]
    pub revision: u64,
    /// Rises each time that all optimizer state starts afresh.
    #[serde(default, skip_serializing_if = "is_default")]
    pub restarts: u64,
    /// Set by the first change: see `identity`.
    #[serde(default, skip_serializing_if = "is_default")]
    first_tag: Option<u32>,
}

#[derive(Clone, Copy)]
pub enum SchemaEdit<'a> {
    /// Replaces these settings. "lr" is the base rate.
    Set(&'a Map<String, Value>),
    /// Takes what the table has none of.
    Offer(Offer),
    /// From a client to a shard. The first shard takes only the revision after its own, which settles any race.
    Revision { schema: Schema, is_follower: bool },
}

/// What a framework would give a table that has none of its own.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Offer {
    /// With its base rate.
    pub optimizer: Option<Optimizer>,
    /// Only for a table that is empty.
    pub init: Option<Init>,
    /// A layer's size. The table keeps the largest.
    pub dense_keys: u64,
    /// Whether the optimizer is a new one, whose state starts afresh even if its kind is the same.
    pub restart: bool,
    /// Whether the table has taken it before. Other clients may have offered theirs since, at other rates.
    pub again: bool,
    /// In place of those two: the step that the optimizer is about to take.
    pub step: Option<OptimizerStep>,
}

/// A step of a framework's optimizer.
#[derive(Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OptimizerStep {
    /// Tells the optimizer from the others of its process.
    pub id: u64,
    /// How many it has taken.
    pub number: u64,
    /// Its rate at this step.
    pub lr: f64,
    /// Its rate without any schedule.
    pub unscaled: f64,
}

impl From<Settings> for Schema {
    fn from(settings: Settings) -> Self {
        let (lr, inherits) = (settings.optimizer.lr(), Inherits::default());
        Self { settings, lr, inherits, dense_keys: 0, revision: 0, restarts: 0, first_tag: None }
    }
}

impl Schema {
    /// Of a new table. It inherits the optimizer and initializer that `fields` leave out.
    pub fn parse(fields: &Map<String, Value>) -> Result<Self> {
        let inherits = Inherits { optimizer: true, lr: true, init: true };
        Self { inherits, ..Settings::default().into() }.with(fields)
    }

    /// The tag of the settings that the table was made with. It tells the table from another of its name.
    pub fn identity(&self) -> u32 {
        self.first_tag.unwrap_or_else(|| self.settings.tag())
    }

    /// Whether the two are of one table, perhaps at different times.
    pub fn is_of_same_table(&self, other: &Self) -> bool {
        self.settings == other.settings || self.identity() == other.identity()
    }

    /// Whether every key has the same row and state under both, and keeps them as long.
    pub fn has_same_rows(&self, other: &Self) -> bool {
        let (own, theirs) = (self.settings.optimizer, other.settings.optimizer);
        let fresh_state = |optimizer: Optimizer| {
            let mut state = [0.0; 2];
            optimizer.reset(&mut state);
            state
        };
        self.settings == Settings { optimizer: own, ..other.settings }
            && self.restarts == other.restarts
            && own.shares_state_with(&theirs)
            && fresh_state(own) == fresh_state(theirs)
    }

    /// Whether it is the table that `asked` would make. Its identity does not say whether defaults were given.
    pub fn answers(&self, asked: &Self) -> bool {
        let ([has, wanted], defaults) = ([self.settings, asked.settings], Settings::default());
        let lost_optimizer =
            self.inherits.optimizer && !asked.inherits.optimizer && wanted.optimizer == defaults.optimizer;
        let lost_init = self.inherits.init && !asked.inherits.init && wanted.init == defaults.init;
        self.is_of_same_table(asked)
            && (!lost_optimizer || has.optimizer == wanted.optimizer)
            && (!lost_init || has.init == wanted.init)
    }

    /// What the edit makes of it, for table `name`.
    pub fn edited(self, name: &str, edit: &SchemaEdit) -> Result<Self> {
        match *edit {
            SchemaEdit::Set(fields) => self.configured(name, fields),
            SchemaEdit::Offer(offer) => self.offered(name, offer),
            SchemaEdit::Revision { schema, is_follower } => self.later_of(name, schema, is_follower),
        }
    }

    fn later_of(self, name: &str, new: Self, is_follower: bool) -> Result<Self> {
        let version = |it: Self| {
            (it.revision, it.restarts, it.settings, it.dense_keys, it.inherits.optimizer, it.inherits.init)
        };
        match new.revision.checked_sub(self.revision) {
            _ if new.identity() != self.identity() => Err(table_replaced(name)),
            Some(1) => Ok(new),
            Some(2..) if is_follower => Ok(new),
            _ if is_follower || version(new) == version(self) => Ok(self),
            _ => Err(error!(AlreadyExists, "another client keeps configuring table {name:?}")),
        }
    }

    fn configured(self, name: &str, fields: &Map<String, Value>) -> Result<Self> {
        let mut fields = fields.clone();
        let lr = fields.remove("lr").map(serde_json::from_value).transpose().map_err(malformed)?;
        let mut new = self.with(&fields)?;
        if let Some(lr) = lr {
            (*new.settings.optimizer.lr_mut(), new.lr, new.inherits.lr) = (lr, lr, false);
        }
        Ok(new.after(self, name))
    }

    fn offered(self, name: &str, offer: Offer) -> Result<Self> {
        let mut new = Self { dense_keys: self.dense_keys.max(offer.dense_keys), ..self };
        if let Some(mut optimizer) = offer.optimizer.filter(|_| self.inherits.optimizer) {
            if offer.again {
                require!(
                    optimizer.is_same_kind(&self.settings.optimizer),
                    "table {name:?} now uses another kind of optimizer, from another client or a rollback; \
                     give all its clients the same kind, or give it its own optimizer"
                );
                *optimizer.lr_mut() = self.settings.optimizer.lr();
            } else if self.inherits.lr {
                new.lr = optimizer.lr();
            }
            new.settings.optimizer = optimizer;
            new.restarts += u64::from(offer.restart);
        }
        if let Some(init) = offer.init.filter(|_| self.inherits.init && self.settings.init == Init::default())
        {
            // Zeros would look like no initializer, and the next offer would replace them.
            (new.settings.init, new.inherits.init) = (init, init != Init::default());
        }
        Ok(new.after(self, name))
    }

    /// A null optimizer or initializer is inherited from now on.
    fn with(mut self, fields: &Map<String, Value>) -> Result<Self> {
        let mut all = serde_json::json!(self.settings);
        for (field, value) in fields {
            let is_null = value.is_null();
            match field.as_str() {
                "optimizer" => (self.inherits.optimizer, self.inherits.lr) = (is_null, is_null),
                "init" => self.inherits.init = is_null,
                _ => {}
            }
            match field.as_str() {
                "optimizer" if is_null => {}
                "dense_keys" if is_null => self.dense_keys = 0,
                "dense_keys" => self.dense_keys = u64::deserialize(value).map_err(malformed)?,
                "init" if is_null => all[field] = serde_json::json!(Init::default()),
                _ => all[field] = value.clone(),
            }
        }
        self.settings = serde_json::from_value(all).map_err(malformed)?;
        if self.settings.dtype == DType::Int8 && self.inherits.optimizer {
            self.settings.optimizer = Optimizer::default();
        }
        if fields.get("optimizer").is_some_and(|optimizer| !optimizer.is_null()) {
            self.lr = self.settings.optimizer.lr();
        }
        Ok(self)
    }

    /// As the revision that follows `old`, unless it changes nothing.
    fn after(mut self, old: Self, name: &str) -> Self {
        self.settings.init = self.settings.init.seeded(name);
        if self != old {
            self.restarts += u64::from(!self.settings.optimizer.is_same_kind(&old.settings.optimizer));
            (self.revision, self.first_tag) = (old.revision + 1, Some(old.identity()));
        }
        self
    }
}

/// For a request that was made for another table of that name, or for other settings.
pub fn table_replaced(name: &str) -> Error {
    error!(NotFound, "table {name:?} has other settings now, or was dropped, and another has its name")
}

fn malformed(cause: serde_json::Error) -> Error {
    error!(InvalidArgument, "bad settings: {cause}")
}
