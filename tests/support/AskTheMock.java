import java.net.HttpURLConnection;
import java.net.Proxy;
import java.net.URI;
import java.util.List;
import java.util.Map;
import java.util.Set;
import javax.security.auth.callback.Callback;
import javax.security.auth.login.AppConfigurationEntry;
import org.apache.kafka.common.security.auth.AuthenticateCallbackHandler;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerToken;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerValidatorCallback;

/** Has a broker accept the bearer tokens for which the URL in the property `mock` answers 200. */
public class AskTheMock implements AuthenticateCallbackHandler {
    record Token(String value, Set<String> scope, long lifetimeMs, String principalName, Long startTimeMs)
        implements OAuthBearerToken {}

    public void handle(Callback[] callbacks) throws java.io.IOException {
        for (Callback each : callbacks) {
            if (each instanceof OAuthBearerValidatorCallback callback) {
                var url = URI.create(System.getProperty("mock") + "/" + callback.tokenValue()).toURL();
                if (((HttpURLConnection) url.openConnection(Proxy.NO_PROXY)).getResponseCode() == 200) {
                    long now = System.currentTimeMillis();
                    callback.token(new Token(callback.tokenValue(), Set.of(), now + 900_000, "role", now));
                } else {
                    callback.error("invalid_token", null, null);
                }
            }
        }
    }

    public void configure(Map<String, ?> settings, String mechanism, List<AppConfigurationEntry> entries) {}

    public void close() {}
}
