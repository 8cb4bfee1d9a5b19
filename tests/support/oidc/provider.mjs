// Serves any number of certified OpenID providers on one port. A POST to / adds one, and answers with its issuer.
import { generateKeyPairSync } from "node:crypto";
import { createServer } from "node:http";
import { createRequire } from "node:module";
import { json } from "node:stream/consumers";

const [packages, port] = process.argv.slice(2);
const { Provider } = await import(createRequire(`${packages}/`).resolve("oidc-provider"));
const keys = [["rsa", { modulusLength: 2048 }], ["ec", { namedCurve: "P-256" }]].map((kind) =>
  generateKeyPairSync(...kind).privateKey.export({ format: "jwk" }),
);
const handlers = [];

// `server` and `client` are the library's own settings. The others give it the habits of other providers.
function create(issuer, { users, server, client, metadata, statuses = {}, access_token_claims }) {
  const resourceIndicators = {
    enabled: Boolean(access_token_claims),
    defaultResource: () => "urn:account",
    useGrantedResource: () => true,
    getResourceServerInfo: () => ({ scope: "", accessTokenFormat: "jwt" }),
  };
  const provider = new Provider(issuer, {
    jwks: { keys },
    cookies: { keys: ["only for tests"] },
    claims: {
      email: ["email", "email_verified"],
      profile: ["preferred_username", "realm_access", "hasgroups"],
      groups: ["groups"],
    },
    pkce: { required: () => true },
    ...server,
    clients: [client],
    features: { devInteractions: { enabled: false }, resourceIndicators, ...server?.features },
    findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ sub, ...users[sub] }) }),
    extraTokenClaims: () => access_token_claims,
    interactions: { url: (_, interaction) => `${issuer}/interaction/${interaction.uid}` },
  });

  provider.use(async (context, next) => {
    if (context.path in statuses) return void (context.status = statuses[context.path]);
    if (context.path.startsWith("/interaction/")) return interact(provider, context, users);
    await next();
    if (context.oidc?.route === "discovery") Object.assign(context.body, metadata);
  });
  return provider.callback();
}

async function interact(provider, context, users) {
  const { params } = await provider.interactionDetails(context.req, context.res);
  const accountId = context.query.user;
  if (!accountId) return void (context.body = Object.keys(users).map((sub) => `<a href="?user=${sub}">${sub}</a>`).join(" "));
  let result = { error: "access_denied", error_description: "not assigned to this application" };
  if (accountId in users) {
    const grant = new provider.Grant({ accountId, clientId: params.client_id });
    grant.addOIDCScope(params.scope);
    result = { login: { accountId }, consent: { grantId: await grant.save() } };
  }
  context.redirect(await provider.interactionResult(context.req, context.res, result));
}

createServer(async (request, response) => {
  if (request.url === "/") {
    const options = await json(request);
    const issuer = `http://127.0.0.1:${port}/${handlers.length}`;
    handlers.push(create(issuer, options));
    return response.end(issuer);
  }
  const [, number, rest] = request.url.match(/^\/(\d+)(.*)/) ?? [];
  if (!handlers[number]) return response.writeHead(404).end();
  Object.assign(request, { originalUrl: request.url, url: rest });
  handlers[number](request, response);
}).listen(port, "127.0.0.1");
