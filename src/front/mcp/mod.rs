//! The MCP server: tools that run a model's code under settings that the model cannot change.

mod delivery;
mod display;
mod given;
mod inbox;
mod outbox;
mod pictures;
mod report;
mod resources;
mod sandbox;
mod terminal;
mod tools;

use std::sync::Arc;

use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, Implementation, ListResourcesResult,
    ListToolsResult, PaginatedRequestParams, ProtocolVersion, ReadResourceRequestParams,
    ReadResourceResponse, ReadResourceResult, ServerCapabilities, ServerConfig, SubscriptionFilter, Tool,
};
use rmcp::service::{RequestContext, ServerInitializeError, SubscriptionContext};
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::{Mutex, watch};

use crate::client::Error;
use crate::protocol::{ErrorReply, RunResult};
use delivery::Courier;
pub use inbox::Folder;
pub use outbox::Outbox;
pub use sandbox::{Sandbox, Settings};

/// Serves one client on standard input and output, until it closes the input.
pub async fn serve(sandbox: Arc<Sandbox>, outbox: Option<Outbox>) -> anyhow::Result<()> {
    let courier = Arc::new(Mutex::new(Courier { outbox, resources: Default::default() }));
    let server =
        Server { tools: tools::list(&sandbox.settings), sandbox, courier, new_files: Default::default() };
    match server.serve(rmcp::transport::stdio()).await {
        Ok(running) => Ok(running.waiting().await.map(drop)?),
        Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

struct Server {
    sandbox: Arc<Sandbox>,
    tools: Vec<Tool>,
    courier: Arc<Mutex<Courier>>,
    /// Each subscription has a receiver.
    new_files: watch::Sender<()>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Program {
    code: String,
    language: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PathArgument {
    path: Option<String>,
}

fn arguments<T: DeserializeOwned>(request: &CallToolRequestParams) -> Result<T, ErrorReply> {
    serde_json::from_value(request.arguments.clone().unwrap_or_default().into()).map_err(ErrorReply::invalid)
}

impl Server {
    async fn call(
        &self,
        request: CallToolRequestParams,
        context: &RequestContext<RoleServer>,
    ) -> Result<CallToolResult, Error> {
        let sandbox = &self.sandbox;
        let program = || {
            let program: Program = arguments(&request)?;
            sandbox.request(program.language.as_deref(), program.code)
        };
        let path = || arguments(&request).map(|place: PathArgument| place.path);
        Ok(match &*request.name {
            tools::RUN_CODE => self.answer(sandbox.run(program()?).await?, false, context).await?,
            tools::RUN_IN_SESSION => {
                let program = &program()?;
                let (result, replaced) =
                    sandbox.in_session(|session| async move { session.run(program).await }).await?;
                self.answer(result, replaced, context).await?
            }
            tools::RESET_SESSION => {
                sandbox.end_session().await?;
                self.courier.lock().await.forget_session();
                report::text("The session has ended. The next call starts a new one.")
            }
            tools::LIST_FILES => report::text(given::list_files(sandbox, &path()?.unwrap_or_default())?),
            tools::ADD_FILE => {
                let path = path()?.ok_or_else(|| ErrorReply::invalid("missing field `path`"))?;
                report::text(given::add_file(sandbox, &path).await?)
            }
            _ => report::text(sandbox.client().await?.card(tools::SABLINE).await?),
        })
    }

    async fn answer(
        &self,
        mut result: RunResult,
        session_replaced: bool,
        context: &RequestContext<RoleServer>,
    ) -> Result<CallToolResult, Error> {
        let most = self.sandbox.settings.max_output_chars;
        let links = context.protocol_version().is_none_or(|version| version >= ProtocolVersion::V_2025_06_18);
        let mut courier = self.courier.clone().lock_owned().await;
        let work = move || {
            if session_replaced {
                courier.forget_session();
            }
            let files = courier.deliver(&mut result, links);
            (!files.names.is_empty(), report::result(&result, files, session_replaced, most))
        };
        let (made_files, answer) = tokio::task::spawn_blocking(work).await.map_err(ErrorReply::internal)?;
        if made_files {
            self.new_files.send_replace(());
            // Under the later versions, a client gets only the notifications that it has subscribed to.
            if context.protocol_version().is_none_or(|version| version.has_initialize()) {
                let _ = context.peer.notify_resource_list_changed().await;
            }
        }
        Ok(answer)
    }
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        let offered =
            ServerCapabilities::builder().enable_tools().enable_resources().enable_resources_list_changed();
        ServerConfig::new(offered.build())
            .with_server_info(Implementation::new("nscell", env!("CARGO_PKG_VERSION")))
    }

    /// The library leaves out what `get_info` does not offer.
    fn accepted_subscription_filter(&self, requested: &SubscriptionFilter) -> Option<SubscriptionFilter> {
        Some(requested.clone())
    }

    async fn listen(&self, context: SubscriptionContext) -> Result<(), ErrorData> {
        let mut new_files = self.new_files.subscribe();
        loop {
            tokio::select! {
                () = context.cancelled() => return Ok(()),
                // The sink sends nothing that the client has not asked for.
                _ = new_files.changed() => drop(context.sink().notify_resource_list_changed().await),
            }
        }
    }

    async fn list_resources(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListResourcesResult, ErrorData> {
        Ok(ListResourcesResult::with_all_items(self.courier.lock().await.resources.list()))
    }

    async fn read_resource(
        &self,
        request: ReadResourceRequestParams,
        _: RequestContext<RoleServer>,
    ) -> Result<ReadResourceResponse, ErrorData> {
        let missing = || ErrorData::resource_not_found("no such file; only the newest are kept", None);
        let contents = self.courier.lock().await.resources.read(&request.uri).ok_or_else(missing)?;
        Ok(ReadResourceResult::new(vec![contents]).into())
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(self.tools.clone()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        if !self.tools.iter().any(|tool| tool.name == request.name) {
            return Err(ErrorData::invalid_params(format!("there is no tool {:?}", request.name), None));
        }
        // Dropping the call cancels its run.
        match context.ct.run_until_cancelled(self.call(request, &context)).await {
            Some(outcome) => Ok(outcome.unwrap_or_else(|error| report::failure(&error)).into()),
            None => Err(ErrorData::internal_error("the call was cancelled", None)),
        }
    }
}
