import java.sql.*;
import java.time.OffsetDateTime;
import java.util.*;

/** What a database tool does through ClickHouse's JDBC driver. Each line of output is a name and what was seen. */
public class JdbcSession {
    static void print(String name, ResultSet rows, String column) throws SQLException {
        List<String> values = new ArrayList<>();
        while (rows.next()) values.add(rows.getString(column));
        System.out.println(name + "=" + String.join(",", values));
    }

    public static void main(String[] arguments) throws Exception {
        try (Connection connection = DriverManager.getConnection(arguments[0], "default", arguments[1])) {
            DatabaseMetaData meta = connection.getMetaData();
            System.out.println("valid=" + connection.isValid(30));
            System.out.println("version=" + meta.getDatabaseProductVersion());
            System.out.println("user=" + meta.getUserName());
            print("schemas", meta.getSchemas(), "TABLE_SCHEM");
            print("tables", meta.getTables(null, "throttlewatch", "%", new String[] {"TABLE", "VIEW"}), "TABLE_NAME");
            print("all tables", meta.getTables(null, null, "%", null), "TABLE_NAME");
            print("columns", meta.getColumns(null, "throttlewatch", "traffic", "%"), "COLUMN_NAME");
            print("keys", meta.getPrimaryKeys(null, "throttlewatch", "rejections"), "COLUMN_NAME");
            print("types", meta.getTypeInfo(), "TYPE_NAME");
            print("functions", meta.getFunctions(null, null, "uniqExact"), "FUNCTION_NAME");

            PreparedStatement query = connection.prepareStatement(
                "SELECT count() AS n, min(ts) AS first FROM rejections WHERE client = ? AND ts >= ?");
            query.setString(1, "guesser");
            query.setObject(2, OffsetDateTime.parse("2026-06-01T14:05:00+02:00"));
            query.setQueryTimeout(25);
            ResultSet row = query.executeQuery();
            row.next();
            System.out.println("guesses=" + row.getLong("n") + " " + row.getObject("first", OffsetDateTime.class));

            Statement statement = connection.createStatement();
            long sum = 0;
            for (ResultSet rows = statement.executeQuery("SELECT number FROM numbers(300000)"); rows.next(); ) {
                sum += rows.getLong(1);
            }
            System.out.println("sum=" + sum);
            statement.setMaxRows(2);
            print("first rows", statement.executeQuery("SELECT number FROM numbers(100000)"), "number");
            try {
                statement.execute("DROP TABLE rejections");
            } catch (SQLException refusal) {
                System.out.println("drop=" + refusal.getMessage().replace('\n', ' '));
            }
        }
    }
}
